"""Starts real vLLM engines, and gives each connector its settings."""

import contextlib
import functools
import json
import os
import shlex
import subprocess
import sys
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from rig.network import LOOPBACK, Node
from rig.servers import HOME, HOST, Failure, Process, Server, new_log, wait_until

RELEASES = ("0.36", "0.35")
# The rig runs with the Python of the release that `--vllm` chose.
RELEASE = Path(sys.prefix).name.removeprefix("vllm-")
MODEL = os.environ["REAL_VLLM_MODEL"]
STAND_IN = Path(__file__).resolve().parent.parent / "stand-in"

MODES = ("nixl-pull", "nixl-push", "mooncake", "moriio-read", "moriio-write")
PROXY_PORT, DISCOVERY_PORT, PROXY_METRICS_PORT = 22000, 22001, 22002
PREFILL_PORT, DECODE_PORT = 22010, 22050
SIDE_CHANNEL_OFFSET = 10  # NIXL's side channel, Mooncake's bootstrap
HOLD_SECONDS = 60  # MoRI-IO's default
RELEASE_SECONDS = 10  # well under the 30 s and 60 s after which engines free blocks unasked
LISTEN_FLAGS = shlex.split(
    f"--host {HOST} --port {PROXY_PORT} --ebpf off"
    f" --prometheus-host {HOST} --prometheus-port {PROXY_METRICS_PORT}"
)

SERVE_FLAGS = shlex.split(
    "--dtype float32 --enforce-eager --max-model-len 2048 --max-num-seqs 16 --block-size 32"
    " --kv-cache-memory-bytes 400000000 --enable-scale-out"
    " --enable-prompt-tokens-details --enable-auto-tool-choice --tool-call-parser pythonic"
    f" {os.environ.get('REAL_VLLM_FLAGS', '')}"
)
SERVE_ENV = {
    "VLLM_ENABLE_RESPONSES_API_STORE": "1",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "OMP_NUM_THREADS": "1",
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",  # two processes per server instead of three
    "VLLM_CPU_SIM_MULTI_NUMA": "0",  # lets ranks share a NUMA node
    "TORCHDYNAMO_DISABLE": "1",  # or the first request for log-probabilities runs a compiler
    "PYTHONPATH": str(STAND_IN),
    "LD_LIBRARY_PATH": str(HOME / "rdma"),
    "UCX_TLS": "tcp,self",
    "UCX_NET_DEVICES": "lo",
}


class BlocksHeld(Failure):
    """An engine's KV usage did not return to 0."""


def check_released(prefill: Server, decode: Server, seconds: int = RELEASE_SECONDS) -> str:
    def holders() -> list[str]:
        pair = {"prefill": prefill, "decode": decode}
        return [name for name, engine in pair.items() if engine.metric("kv_cache_usage_perc")]

    if not wait_until(lambda: not holders(), seconds):
        raise BlocksHeld(f"KV blocks are still held after {seconds} s by {holders()}")
    return "KV usage is 0 on both engines"


@functools.cache
def fork_server(release: str) -> subprocess.Popen[str]:
    """It ends with the rig, when its input is closed."""
    script = Path(__file__).with_name("fork_server.py")
    with new_log(f"fork-server-{release}").open("ab") as log:
        return subprocess.Popen(
            [HOME / f"vllm-{release}/bin/python", "-P", "-u", script],
            env={**os.environ, **SERVE_ENV},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=log,
            text=True,
            start_new_session=True,
        )


@contextlib.contextmanager
def run_engine(
    name: str,
    port: int,
    flags: Sequence[str],
    env: Mapping[str, str],
    *,
    model: str = MODEL,
    release: str = RELEASE,
    node: Node = LOOPBACK,
) -> Iterator[Server]:
    """Runs `vllm serve` in its own process group, all of which is stopped on the way out."""
    command = ["vllm", "serve", model, "--host", node.host, "--port", str(port)]
    if model == MODEL:
        command.append("--enable-tokenizer-info-endpoint")  # for lm_eval; Rust would refuse it
    log, parent = new_log(name), fork_server(release)
    job = {
        "command": [*command, *SERVE_FLAGS, *flags],
        "env": {"VLLM_HOST_IP": node.host, "GLOO_SOCKET_IFNAME": node.interface, **env},
        "network": node.namespace,
        "log": str(log),
    }
    assert parent.stdin and parent.stdout
    print(json.dumps(job), file=parent.stdin, flush=True)
    if not (pid := parent.stdout.readline()):
        raise Failure(f"vLLM {release} cannot be imported; see fork-server-{release}.log")
    process = Process(int(pid))
    try:
        yield Server(port, process, log, node.host)
    finally:
        process.end()


def moriio_configs(mode: str, proxy_binary: str, hold: int, start: int) -> list[str]:
    """The proxy's own word for prefill's and decode's settings, unchanged."""
    flags = f"worker-config --mode {mode.partition('-')[2]} --proxy {HOST}:{DISCOVERY_PORT}"
    flags += f" --prefill {HOST}:{PREFILL_PORT} --decode {HOST}:{DECODE_PORT}"
    flags += f" --kv-hold-secs {hold} --start {start}"
    return subprocess.check_output([proxy_binary, *flags.split()], text=True).splitlines()


def connector(
    mode: str, role: str, port: int, proxy_binary: str, hold: int, start: int = 0
) -> tuple[str, dict[str, str]]:
    """The --kv-transfer-config and the environment of one engine."""
    if mode.startswith("moriio"):
        return moriio_configs(mode, proxy_binary, hold, start)[role == "kv_consumer"], {}
    return named_connector(mode, role, port)


def named_connector(mode: str, role: str, port: int) -> tuple[str, dict[str, str]]:
    """The same for NIXL and Mooncake, whose workers do not register."""
    side_port = str(port + SIDE_CHANNEL_OFFSET)
    settings: dict[str, Any] = {"kv_role": role}
    if mode == "mooncake":
        settings["kv_connector"] = "MooncakeConnector"
        settings["kv_connector_extra_config"] = {"mooncake_protocol": "tcp"}
        return json.dumps(settings), {
            "VLLM_MOONCAKE_BOOTSTRAP_PORT": side_port,
            "MC_FORCE_TCP": "1",
            "MC_TCP_BIND_ADDRESS": HOST,
            "MC_MIN_RPC_PORT": "22100",
            "MC_MAX_RPC_PORT": "22199",
        }
    settings |= {"kv_connector": "NixlConnector", "kv_buffer_device": "cpu"}
    settings["kv_connector_extra_config"] = {"transfer_mode": mode.partition("-")[2]}
    return json.dumps(settings), {
        "VLLM_NIXL_SIDE_CHANNEL_HOST": HOST,
        "VLLM_NIXL_SIDE_CHANNEL_PORT": side_port,
    }


@contextlib.contextmanager
def run_pair(
    mode: str,
    proxy_binary: str,
    more_flags: Sequence[str] = (),
    hold: int = HOLD_SECONDS,
    prefill_flags: Sequence[str] = (),
) -> Iterator[tuple[Server, Server]]:
    """Yields a healthy prefill engine and a healthy decode engine."""
    with contextlib.ExitStack() as stack:

        def start(name: str, role: str, port: int, own_flags: Sequence[str] = ()) -> Server:
            config, env = connector(mode, role, port, proxy_binary, hold)
            flags = ["--kv-transfer-config", config, *more_flags, *own_flags]
            return stack.enter_context(run_engine(f"{mode}-{name}", port, flags, env))

        prefill = start("prefill", "kv_producer", PREFILL_PORT, prefill_flags)
        decode = start("decode", "kv_consumer", DECODE_PORT)
        prefill.wait_healthy(300)
        decode.wait_healthy(300)
        yield prefill, decode


def proxy_flags(mode: str) -> list[str]:
    """The flags that put the proxy in front of the pair."""
    flags = [*LISTEN_FLAGS, "--vllm-pd-disaggregation", "--kv-connector", mode.partition("-")[0]]
    if mode.startswith("moriio"):
        return [*flags, "--vllm-discovery-address", f"{HOST}:{DISCOVERY_PORT}"]
    flags += ["--prefill", f"http://{HOST}:{PREFILL_PORT}"]
    if mode == "mooncake":
        flags.append(str(PREFILL_PORT + SIDE_CHANNEL_OFFSET))
    return [*flags, "--decode", f"http://{HOST}:{DECODE_PORT}"]
