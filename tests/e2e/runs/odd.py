"""Adds one prefill worker that cannot pair to a healthy fleet under load."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from checks import greedy, load, transfers
from rig import engines
from rig.fleet import Fleet, Worker
from rig.servers import Failure
from runs.shapes import ANY_RANK, MORIIO

HEALTHY = Worker("prefill", 0), Worker("decode", 1), Worker("decode", 2)
JOINER = Worker("prefill", 3)
# A proxy that would use the odd worker is all but sure to do so in this many requests.
REQUESTS = 40
VERDICT_SECONDS = 60
OTHER_RELEASE = next(release for release in engines.RELEASES if release != engines.RELEASE)


@dataclass(frozen=True)
class Kind:
    phrase: str  # what `cannot_pair` must name
    modes: Sequence[str]
    worker: Worker


KINDS = {
    "block-size": Kind("block size", MORIIO, replace(JOINER, flags=["--block-size", "64"])),
    "dtype": Kind("cache type", MORIIO, replace(JOINER, flags=["--dtype", "bfloat16"])),
    "tp": Kind("TP size", ["moriio-read"], replace(JOINER, tp=2)),
    "weights": Kind("weights", ["moriio-write", "nixl-pull"], replace(JOINER, weights=1)),
    "release": Kind("vLLM release", ["nixl-pull"], replace(JOINER, release=OTHER_RELEASE)),
}


def reason(fleet: Fleet, worker: Worker) -> str:
    return "".join(entry.get("cannot_pair") or "" for entry in fleet.entries(worker))


def check_mode(fleet: Fleet, kind: Kind, proxy_flags: Sequence[str]) -> None:
    questions = greedy.right_answers(0)
    with fleet:
        # Without a warm-up, a new worker gets its full share at once.
        fleet.launch(HEALTHY, [*ANY_RANK, "--warm-up-secs", "0", *proxy_flags])
        with load.running(fleet.proxy, questions) as clients:
            clients.wait_for_more(load.CLIENTS)
            fleet.add(kind.worker)
            clients.wait_for(lambda: bool(fleet.entries(kind.worker)), "the odd worker's entry")
            # Without a verdict the run goes on, to show what harm the worker does.
            clients.wait_until(lambda: bool(reason(fleet, kind.worker)), VERDICT_SECONDS)
            clients.wait_for_more(REQUESTS)
        if dead := [engine.log for engine in fleet.servers() if not engine.is_healthy()]:
            raise Failure(f"an engine has died; see {dead[0]}")
        if kind.phrase not in (said := reason(fleet, kind.worker)):
            raise Failure(f"cannot_pair does not name the {kind.phrase}: {said!r}")
        if blamed := [text for worker in HEALTHY if (text := reason(fleet, worker))]:
            raise Failure(f"a worker that has a partner is said to have none: {blamed[0]!r}")
        reports = (
            f"{len(clients.answers)} answers equal one server's",
            transfers.check_transferred(fleet, clients.answers),
            transfers.check_released(fleet),
            f"cannot_pair is {said!r}",
        )
    print(f"{fleet.name}: {'; '.join(reports)}")


def check(name: str, proxy_binary: str, more_flags: Sequence[str]) -> None:
    for mode in KINDS[name].modes:
        check_mode(Fleet(f"odd-{name}-{mode}", mode, proxy_binary), KINDS[name], more_flags)
