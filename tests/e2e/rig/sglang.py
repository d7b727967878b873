"""Starts real SGLang engines on the generated model, and the proxy in front of them."""

import contextlib
import json
import os
import shlex
from collections.abc import Iterator, Sequence

from rig import engines, generated_model
from rig.fleet import PATIENCE
from rig.servers import HOME, HOST, Failure, Server, run_server, wait_until

PYTHON = str(HOME / "sglang/bin/python")
FIRST_PORT, PORTS_PER_WORKER, BOOTSTRAP_OFFSET = 23000, 400, 1
CONTEXT = 16000
# SGLang notices a closed leg within 4 s. Unasked, it would wait 300 s for a partner.
RELEASE_SECONDS = 20
# Decode frees a broken transfer's KV when prefill says that it has stopped writing, or after this.
UNCONFIRMED_SECONDS = 30
ENV = shlex.split(
    "SGLANG_USE_CPU_ENGINE=1 TORCHDYNAMO_DISABLE=1 OMP_NUM_THREADS=1 GLOO_SOCKET_IFNAME=lo"
    f" SGLANG_HOST_IP={HOST} MC_FORCE_TCP=1 MC_TCP_BIND_ADDRESS={HOST}"
    f" LD_LIBRARY_PATH={HOME / 'rdma'}"
)
FLAGS = shlex.split(
    f"--served-model-name {generated_model.NAME} --host {HOST} --device cpu --dtype float32"
    " --attention-backend torch_native --grammar-backend none --disable-overlap-schedule"
    f" --skip-server-warmup --max-total-tokens 16384 --context-length {CONTEXT}"
    " --max-running-requests 8 --enable-cache-report"
    " --disaggregation-transfer-backend mooncake_tcp"
)
ROLE_FLAGS = {
    "plain": "",
    "prefill": "--disaggregation-mode prefill",
    # The default backup needs CUDA.
    "decode": "--disaggregation-mode decode --disaggregation-decode-retraction-backup none",
}


def run_engine(role: str, number: int, ranks: int = 1) -> contextlib.AbstractContextManager[Server]:
    """The model must have been written. Its number chooses its ports."""
    port = FIRST_PORT + PORTS_PER_WORKER * number
    # Unless it is given cores, SGLang wants a NUMA node for each rank.
    cores = ",".join(map(str, os.sched_getaffinity(0)))
    command = ["env", *ENV, "SGLANG_CPU_OMP_THREADS_BIND=" + "|".join([cores] * ranks)]
    command += [PYTHON, "-m", "sglang.launch_server", *FLAGS, *ROLE_FLAGS[role].split()]
    command += ["--model-path", str(generated_model.FOLDER), "--port", str(port)]
    command += ["--disaggregation-bootstrap-port", str(port + BOOTSTRAP_OFFSET)]
    command += ["--dp-size", str(ranks)]
    return run_server(f"sglang-{role}-{number}", port, command)


@contextlib.contextmanager
def run_proxy(
    binary: str, prefill: Sequence[Server], decode: Sequence[Server], flags: Sequence[str]
) -> Iterator[Server]:
    """Yields the proxy once all these engines serve."""
    command = [binary, "--pd-disaggregation", *engines.LISTEN_FLAGS, "--routing-headers", *flags]
    for flag, servers in (("--prefill", prefill), ("--decode", decode)):
        for server in servers:
            server.wait_healthy(PATIENCE)
            command += [flag, server.url]
    with run_server("sglang-proxy", engines.PROXY_PORT, command) as proxy:
        proxy.wait_healthy(PATIENCE)
        if not wait_until(lambda: proxy.request("/health").startswith("All"), PATIENCE):
            raise Failure(f"not every engine is admitted; see {proxy.log}")
        yield proxy


def load(engine: Server) -> tuple[int, int]:
    """Its requests, and the tokens of KV that they hold."""
    ranks = json.loads(engine.request("/v1/loads"))["loads"]
    requests = sum(rank["num_running_reqs"] + rank["num_waiting_reqs"] for rank in ranks)
    return requests, sum(rank["num_used_tokens"] for rank in ranks)


def check_released(*servers: Server, seconds: int = RELEASE_SECONDS) -> str:
    def loads() -> list[tuple[int, int]]:
        return [load(server) for server in servers]

    if not wait_until(lambda: set(loads()) == {(0, 0)}, seconds):
        raise engines.BlocksHeld(f"requests and tokens after {seconds} s: {loads()}")
    return "KV usage is 0"
