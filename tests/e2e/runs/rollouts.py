"""Replaces every worker of a fleet in turn, under load, as an operator would."""

import subprocess
from collections.abc import Sequence
from dataclasses import replace

from checks import greedy, load, transfers
from rig.fleet import PATIENCE, Fleet, Worker
from rig.servers import Failure
from runs.shapes import ANY_RANK

# In this order there is always a pair that matches, and at times a worker that matches none.
WORKERS = Worker("prefill", 0), Worker("decode", 1), Worker("prefill", 2), Worker("decode", 3)
REQUESTS_PER_STEP = 30


def replace_worker(fleet: Fleet, old: Worker, new: Worker) -> None:
    """The new worker has the old one's address, and the proxy is told nothing about it."""
    drain = [fleet.proxy_binary, "drain", old.address, "--wait", "--proxy", fleet.proxy.url]
    subprocess.run(drain, check=True, timeout=PATIENCE, stdout=subprocess.DEVNULL)
    fleet.stop(old)
    fleet.start(new)
    fleet.wait_admitted(new)


def roll(
    fleet: Fleet, old: Sequence[Worker], new: Sequence[Worker], proxy_flags: Sequence[str]
) -> None:
    questions = greedy.right_answers(old[0].weights, new[0].weights)
    with fleet:
        prefill_first = sorted(old, key=lambda worker: worker.role != "prefill")
        fleet.launch(prefill_first, [*ANY_RANK, "--warm-up-secs", "0", *proxy_flags])
        with load.running(fleet.proxy, questions) as during:
            for one, other in zip(old, new, strict=True):
                during.wait_for_more(REQUESTS_PER_STEP)
                replace_worker(fleet, one, other)
        if alone := sum(answer.prefill is None for answer in during.answers):
            raise Failure(f"{alone} of {len(during.answers)} requests were not handed off")
        print(f"{fleet.name}: all {len(during.answers)} answers during the roll-out were right")

        before = transfers.transferred(fleet)
        with load.running(fleet.proxy, [(text, right[1:]) for text, right in questions]) as after:

            def has_met_all() -> bool:
                return len({(one.prefill, one.decode) for one in after.answers[:]}) >= 4

            after.wait_for(has_met_all, "a request through each pair of new workers")
        reports = (
            f"after it, {len(after.answers)} answers through all four pairs equal a new server's",
            transfers.check_transferred(fleet, after.answers, before),
            transfers.check_released(fleet),
        )
    print(f"{fleet.name}: {'; '.join(reports)}")


def check_upgrade(proxy_binary: str, more_flags: Sequence[str]) -> None:
    old, new = ([replace(one, release=r) for one in WORKERS] for r in ("0.35", "0.36"))
    roll(Fleet("upgrade", "nixl-pull", proxy_binary), old, new, more_flags)


def check_new_weights(proxy_binary: str, more_flags: Sequence[str]) -> None:
    new = [replace(worker, weights=1) for worker in WORKERS]
    for mode in ("moriio-write", "nixl-pull"):
        roll(Fleet(f"new-weights-{mode}", mode, proxy_binary), WORKERS, new, more_flags)
