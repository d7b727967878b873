"""Adds, moves and removes a MoRI-IO instance on two nodes, under load, with one proxy process."""

import subprocess
import tempfile
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from checks import greedy, load, transfers
from rig import network
from rig.fleet import PATIENCE, Fleet, Worker
from rig.servers import Failure
from runs.shapes import ANY_RANK

NAME = "instances"


def until_all_ranks_serve(clients: load.Load, worker: Worker) -> None:
    start = len(clients.answers)

    def ranks() -> set[str]:
        slots = {one.decode or "" for one in clients.answers[start:]}
        return {slot for slot in slots if f":{worker.port}" in slot}

    clients.wait_for(lambda: len(ranks()) == worker.dp, f"each rank of {worker.address}")


def remove(fleet: Fleet, worker: Worker) -> None:
    for server in fleet.running[worker.number][1][: 1 if worker.is_headless else None]:
        drain = [fleet.proxy_binary, "drain", server.address, "--wait", "--proxy", fleet.proxy.url]
        subprocess.run(drain, check=True, timeout=PATIENCE, stdout=subprocess.DEVNULL)
    fleet.stop(worker)


def check(proxy_binary: str, more_flags: Sequence[str]) -> None:
    questions = greedy.right_answers(0)
    with (
        network.two_nodes() as (first, second),
        network.bridged_node(3) as third,
        tempfile.TemporaryDirectory() as folder,
        Fleet(NAME, "moriio-write", proxy_binary, is_bridged=True) as fleet,
    ):
        config = Path(folder, "pdproxy.toml")
        config.write_text("warm-up-secs = 0\n")
        pair = Worker("prefill", 0, nodes=[first]), Worker("decode", 1, nodes=[first])
        fleet.launch(pair, [*ANY_RANK, "--config", str(config), *more_flags])
        added = Worker("decode", 2, dp=2, nodes=[first, second])
        moved = replace(added, nodes=[first, third], is_headless=True)

        with load.running(fleet.proxy, questions) as clients:
            nodes = fleet.flags_that_name(added)[1].split(",")
            fleet.proxy.open(f"/workers/{added.address}", {"nodes": nodes}, PATIENCE, "PATCH")
            fleet.start(added)
            until_all_ranks_serve(clients, added)
            print(f"{NAME}: added through the worker API, after {len(clients.answers)} answers")

            remove(fleet, added)
            named = fleet.flags_that_name(moved)[1]
            config.write_text(f"warm-up-secs = 0\nmoriio-nodes = ['{named}']\n")
            fleet.start(moved)
            until_all_ranks_serve(clients, moved)
            print(f"{NAME}: moved through the file, after {len(clients.answers)} answers")

            remove(fleet, moved)
            clients.wait_for(lambda: not fleet.entries(moved), "the instance to leave")
        if alone := sum(answer.prefill is None for answer in clients.answers):
            raise Failure(f"{alone} of {len(clients.answers)} requests were not handed off")
        report = f"all {len(clients.answers)} answers equal one server's"
        print(f"{NAME}: removed; {report}; {transfers.check_released(fleet)}")
