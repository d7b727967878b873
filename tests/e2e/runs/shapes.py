"""Checks one prefill and one decode instance in each shape, on every pair of their ranks."""

from collections.abc import Sequence
from dataclasses import replace

from checks import greedy, load, transfers
from rig import network
from rig.fleet import Fleet, Worker

PREFILL, DECODE = Worker("prefill", 0), Worker("decode", 1)
MORIIO = ("moriio-read", "moriio-write")
SERIAL_BY_DEFAULT = ("nixl-push", "mooncake")
ANY_RANK = ["--prefill-policy", "random", "--decode-policy", "random"]


def check_pair(fleet: Fleet, prefill: Worker, decode: Worker, proxy_flags: Sequence[str]) -> None:
    questions, pairs = greedy.right_answers(0), prefill.dp * decode.dp
    with fleet:
        fleet.launch([prefill, decode], [*ANY_RANK, *proxy_flags])
        with load.running(fleet.proxy, questions) as clients:

            def has_met_all() -> bool:
                return len({(one.prefill, one.decode) for one in clients.answers[:]}) >= pairs

            clients.wait_for_more(len(questions))
            clients.wait_for(has_met_all, f"a request through each of {pairs} pairs of ranks")
        reports = (
            f"{len(clients.answers)} answers through {pairs} pair(s) of ranks equal one server's",
            transfers.check_transferred(fleet, clients.answers),
            transfers.check_released(fleet),
        )
    print(f"{fleet.name}: {'; '.join(reports)}")


def check_sizes(
    modes: Sequence[str], proxy_binary: str, more_flags: Sequence[str], *, dp: int = 1, tp: int = 1
) -> None:
    pair = replace(PREFILL, dp=dp, tp=tp), replace(DECODE, dp=dp, tp=tp)
    for mode in modes:
        name = f"{mode}-dp{dp}-tp{tp}"
        check_pair(Fleet(name, mode, proxy_binary), *pair, more_flags)
        if mode in SERIAL_BY_DEFAULT:
            flags = ["--write-order", "concurrent", *more_flags]
            check_pair(Fleet(f"{name}-concurrent", mode, proxy_binary), *pair, flags)


def check_unequal_tp(proxy_binary: str, more_flags: Sequence[str]) -> None:
    """READ cannot reshard, so both of its sizes must be at or above the two KV heads."""
    for mode, prefill, decode, flags in (
        ("moriio-write", 2, 1, []),
        ("moriio-write", 1, 2, []),
        ("moriio-read", 2, 4, ["--allow-unequal-tp"]),
    ):
        fleet = Fleet(f"{mode}-tp{prefill}-to-tp{decode}", mode, proxy_binary)
        pair = replace(PREFILL, tp=prefill), replace(DECODE, tp=decode)
        check_pair(fleet, *pair, [*flags, *more_flags])


def check_two_nodes(proxy_binary: str, more_flags: Sequence[str]) -> None:
    """READ cannot fetch from several nodes, so there only decode has two."""
    with network.two_nodes() as nodes:
        decode = replace(DECODE, dp=2, nodes=nodes, is_headless=True)
        for mode, prefill in (
            ("moriio-write", replace(PREFILL, dp=4, nodes=nodes)),
            ("moriio-read", replace(PREFILL, nodes=nodes[:1])),
        ):
            fleet = Fleet(f"{mode}-two-nodes", mode, proxy_binary, is_bridged=True)
            check_pair(fleet, prefill, decode, more_flags)


def check_rust_frontend(proxy_binary: str, more_flags: Sequence[str]) -> None:
    # Unlike "auto", "1" fails rather than fall back to Python. Rust cannot store responses.
    env = {"VLLM_USE_RUST_FRONTEND": "1", "VLLM_ENABLE_RESPONSES_API_STORE": "0"}
    fleet = Fleet("moriio-write-rust-frontend", "moriio-write", proxy_binary)
    check_pair(fleet, replace(PREFILL, dp=2, env=env), replace(DECODE, dp=2, env=env), more_flags)
