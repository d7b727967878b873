"""Imports vLLM once and forks each `vllm serve` from that, as importing is most of a start.

It reads one job a line, as JSON, and answers each with the process id. It runs with the Python of
the release that it serves.
"""

import contextlib
import ctypes
import gc
import importlib
import json
import multiprocessing
import os
import signal
import sys
from typing import Any, NoReturn

# What an API server, an engine core and a worker would each import.
PRELOADED = (
    "vllm.entrypoints.cli.main",
    "vllm.entrypoints.cli.benchmark.main",
    "vllm.entrypoints.cli.launch",
    "vllm.entrypoints.cli.openai",
    "vllm.entrypoints.cli.run_batch",
    "vllm.entrypoints.cli.serve",
    "vllm.entrypoints.anthropic.serving",
    "vllm.entrypoints.openai.chat_completion.serving",
    "vllm.entrypoints.openai.completion.serving",
    "vllm.entrypoints.openai.responses.serving",
    "vllm.model_executor.models.llama",
    "vllm.v1.attention.backends.cpu_attn",
    "vllm.v1.core.sched.scheduler",
    "vllm.v1.engine.async_llm",
    "vllm.v1.engine.core",
    "vllm.v1.executor.multiproc_executor",
    "vllm.v1.worker.cpu.standalone_model_runner",
    "vllm.v1.worker.cpu_worker",
    "transformers.models.llama.modeling_llama",
)
CLONE_NEWNET = 0x40000000


def join_network(path: str) -> None:
    with open(path) as namespace:
        if ctypes.CDLL(None, use_errno=True).setns(namespace.fileno(), CLONE_NEWNET):
            raise OSError(ctypes.get_errno(), f"cannot join {path}")


def serve(job: dict[str, Any]) -> NoReturn:
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    log = os.open(job["log"], os.O_WRONLY | os.O_APPEND)
    for descriptor in (1, 2):
        os.dup2(log, descriptor)
    if job["network"]:
        join_network(job["network"])
    os.environ.update(job["env"])
    sys.argv = job["command"]
    print(*sys.argv, flush=True)
    sys.exit(importlib.import_module(PRELOADED[0]).main())


def main() -> None:
    # vLLM logs to standard output, so the answers get a descriptor of their own.
    answers = os.dup(1)
    os.dup2(2, 1)
    for name in PRELOADED:
        importlib.import_module(name)
    # On a CPU vLLM spawns its processes, only so that each can bind its own OpenMP threads.
    fork = multiprocessing.get_context("fork")
    vars(multiprocessing)["get_context"] = lambda method=None: fork
    gc.freeze()

    children = []
    while line := sys.stdin.readline():
        sys.stdout.flush()
        if not (child := os.fork()):
            os.setsid()
            os.write(answers, b"%d\n" % os.getpid())
            os.close(answers)
            serve(json.loads(line))
        children.append(child)
    # The rig has ended, perhaps without the chance to stop its engines.
    for child in children:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(child, signal.SIGKILL)
    os._exit(0)


if __name__ == "__main__":
    main()
