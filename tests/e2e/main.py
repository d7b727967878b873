"""Checks that a proxy in front of real engines answers as one server does."""

import argparse
import http.client
import shlex
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import anthropic
import openai

from rig import engines, network
from rig.servers import LOGS, Failure
from runs import (
    compare,
    early_token,
    engine_model,
    fetch,
    full_decode,
    instances,
    kv_events,
    modes,
    odd,
    parsers,
    prompt_ids,
    resume,
    rollouts,
    scheduler,
    sglang,
    shapes,
    sidecar,
    tenants,
)

# What a faulty proxy can cause. A malformed answer raises one of the last two.
EXPECTED_ERRORS = (
    Failure,
    OSError,
    http.client.HTTPException,
    subprocess.TimeoutExpired,
    subprocess.CalledProcessError,
    openai.APIError,
    anthropic.APIError,
    LookupError,
    ValueError,
)
BOTH_RELEASES = [f"vllm-{release}" for release in engines.RELEASES]


@dataclass(frozen=True)
class Run:
    check: Callable[[str, Sequence[str]], None]  # takes the proxy's binary and more flags for it
    needs: Sequence[str] = ()  # the parts that `setup` must install, beyond the chosen release


def baseline_needs(mode: str) -> list[str]:
    return ["model", "lm-eval", *(["rdma"] if mode == "mooncake" else [])]


RUNS = {
    "quick": Run(partial(shapes.check_sizes, [*shapes.MORIIO, "nixl-pull", "nixl-push"])),
    "dp": Run(partial(shapes.check_sizes, shapes.MORIIO, dp=2)),
    "tp": Run(partial(shapes.check_sizes, shapes.MORIIO, tp=2)),
    "dp-tp": Run(partial(shapes.check_sizes, shapes.MORIIO, dp=2, tp=2)),
    "unequal-tp": Run(shapes.check_unequal_tp),
    "two-nodes": Run(shapes.check_two_nodes),
    "instances": Run(instances.check),
    "dp-nixl": Run(partial(shapes.check_sizes, ["nixl-pull", "nixl-push"], dp=2)),
    "dp-mooncake": Run(partial(shapes.check_sizes, ["mooncake"], dp=2), ["rdma"]),
    "rust-frontend": Run(shapes.check_rust_frontend),
    **{
        f"odd-{kind}": Run(partial(odd.check, kind), BOTH_RELEASES if kind == "release" else [])
        for kind in odd.KINDS
    },
    "upgrade": Run(rollouts.check_upgrade, BOTH_RELEASES),
    "new-weights": Run(rollouts.check_new_weights),
    "sglang": Run(sglang.check, sglang.NEEDS),
    "sglang-dp": Run(sglang.check_ranks, sglang.NEEDS),
    "sglang-mixed": Run(sglang.check_mixed, sglang.NEEDS),
    "engine-model": Run(engine_model.check),
    "scheduler": Run(scheduler.check),
    "fetch": Run(fetch.check),
    "fetch-shapes": Run(fetch.check_shapes),
    "early-token-parsers": Run(early_token.check_parsers, ["model"]),
    "compare": Run(partial(compare.check, "moriio-read")),
    **{
        f"compare-{mode}": Run(partial(compare.check, mode), ["rdma"] if mode == "mooncake" else [])
        for mode in engines.MODES
        if mode != "moriio-read"
    },
    **{mode: Run(partial(modes.check_mode, mode), baseline_needs(mode)) for mode in engines.MODES},
    **{
        name: Run(partial(modes.check_sidecar, name), baseline_needs(mode))
        for name, mode in sidecar.MODES.items()
    },
    **{
        run.NAME: Run(run.check, ["model"])
        for run in (full_decode, kv_events, resume, parsers, prompt_ids, tenants, early_token)
    },
}


def parse_args() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="cargo xtask e2e", description=__doc__)
    parser.add_argument("proxy", metavar="PROXY_BINARY")
    parser.add_argument("runs", metavar="RUN", nargs="*", help=f"default: {' '.join(RUNS)}")
    parser.add_argument(
        "--vllm", choices=engines.RELEASES, default=engines.RELEASES[0], help="the engines' release"
    )
    parser.add_argument(
        "--proxy-flags", type=shlex.split, default=[], help="more flags for the proxy"
    )
    parser.add_argument("--needs", action="store_true", help=argparse.SUPPRESS)
    args = parser.parse_intermixed_args()
    if not shutil.which(args.proxy):
        parser.error(f"{args.proxy} is not an executable")
    if unknown := set(args.runs) - set(RUNS):
        parser.error(f"unknown run: {', '.join(sorted(unknown))}")
    args.runs = args.runs or list(RUNS)
    return args


def main() -> int:
    args = parse_args()
    if args.needs:
        print(f"vllm-{args.vllm}", *sorted({part for run in args.runs for part in RUNS[run].needs}))
        return 0
    network.prepare()
    # These then unwind the stack, so that the children are stopped.
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda received, _frame: sys.exit(128 + received))

    results, failed = [], False
    for name in args.runs:
        started, outcome = time.monotonic(), "ok"
        try:
            RUNS[name].check(args.proxy, args.proxy_flags)
        except EXPECTED_ERRORS as error:
            print(f"{name}: {type(error).__name__}: {error} (logs are in {LOGS})")
            outcome, failed = "FAILED", True
        results.append(f"{name} {outcome} ({time.monotonic() - started:.0f} s)")
    print(f"{'FAIL' if failed else 'PASS'} on vLLM {args.vllm}: {', '.join(results)}")
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
