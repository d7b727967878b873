"""Starts, observes and stops real vLLM servers inside a loopback-only network namespace."""

import contextlib
import fcntl
import json
import os
import re
import shlex
import signal
import socket
import struct
import subprocess
import sys
import time
import urllib.request
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

HOME = Path(os.environ["REAL_VLLM_HOME"])
MODEL = os.environ["REAL_VLLM_MODEL"]
LOGS = HOME / "logs"
VLLM = str(HOME / "venv/bin/vllm")
STAND_IN = Path(__file__).resolve().parent.parent / "stand-in"

MODES = ("nixl-pull", "nixl-push", "mooncake", "moriio-read", "moriio-write")
HOST = "127.0.0.1"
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
    " --kv-cache-memory-bytes 400000000 --enable-scale-out --enable-tokenizer-info-endpoint"
    " --enable-prompt-tokens-details --enable-auto-tool-choice --tool-call-parser pythonic"
    f" {os.environ.get('REAL_VLLM_FLAGS', '')}"
)
SERVE_ENV = {
    "VLLM_ENABLE_RESPONSES_API_STORE": "1",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "OMP_NUM_THREADS": "1",
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",  # two processes per server instead of three
    "GLOO_SOCKET_IFNAME": "lo",
    "UCX_TLS": "tcp,self",
    "UCX_NET_DEVICES": "lo",
}


class Failure(Exception):
    """Something that should hold does not. The message is one line."""


class BlocksHeld(Failure):
    """An engine's KV usage did not return to 0."""


def prepare_namespace() -> None:
    """Brings loopback up, and makes signals unwind the stack so that children are stopped."""
    routes = Path("/proc/net/route").read_text().splitlines()[1:]
    if routes:
        sys.exit("FAIL: not in a private network namespace; use `cargo xtask e2e`")
    siocsifflags, iff_up = 0x8914, 0x1
    with socket.socket() as sock:
        fcntl.ioctl(sock, siocsifflags, struct.pack("16sH22x", b"lo", iff_up))
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda received, _frame: sys.exit(128 + received))


def wait_until(condition: Callable[[], bool], seconds: float) -> bool:
    deadline = time.monotonic() + seconds
    while not condition():
        if time.monotonic() > deadline:
            return False
        time.sleep(0.25)
    return True


@dataclass(frozen=True)
class Server:
    """An HTTP server that runs as a child process: an engine or the proxy."""

    port: int
    process: subprocess.Popen[bytes]
    log: Path
    api_key: str | None = None
    headers: Mapping[str, str] = field(default_factory=dict)

    @property
    def url(self) -> str:
        return f"http://{HOST}:{self.port}"

    def request(self, path: str, body: Mapping[str, Any] | None = None) -> str:
        data = None if body is None else json.dumps(body).encode()
        headers = {} if body is None else {"content-type": "application/json"}
        if self.api_key:
            headers["x-api-key"] = self.api_key
        request = urllib.request.Request(self.url + path, data, {**self.headers, **headers})
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with direct.open(request, timeout=300) as response:
            return str(response.read(), "utf-8")

    def is_healthy(self) -> bool:
        if self.process.poll() is not None:
            raise Failure(f"exited with status {self.process.returncode}; see {self.log}")
        try:
            self.request("/health")
        except OSError:
            return False
        return True

    def wait_healthy(self, seconds: float) -> None:
        if not wait_until(self.is_healthy, seconds):
            raise Failure(f"/health is not 200 after {seconds} s; see {self.log}")

    def metric(self, name: str, label: str = "") -> float:
        """Sums the series of vllm:NAME whose labels contain the given text."""
        pattern = rf"^vllm:{name}\{{[^}}]*{re.escape(label)}[^}}]*\}} (\S+)$"
        values = re.findall(pattern, self.request("/metrics"), re.MULTILINE)
        if not values:
            raise Failure(f"{self.url}/metrics has no vllm:{name} {label}")
        return sum(map(float, values))


def check_released(prefill: Server, decode: Server, seconds: int = RELEASE_SECONDS) -> str:
    def holders() -> list[str]:
        pair = {"prefill": prefill, "decode": decode}
        return [name for name, engine in pair.items() if engine.metric("kv_cache_usage_perc")]

    if not wait_until(lambda: not holders(), seconds):
        raise BlocksHeld(f"KV blocks are still held after {seconds} s by {holders()}")
    return "KV usage is 0 on both engines"


@contextlib.contextmanager
def run_server(
    name: str, port: int, command: Sequence[str], env: Mapping[str, str]
) -> Iterator[Server]:
    """Runs a server in its own process group, all of which is stopped on the way out."""
    LOGS.mkdir(exist_ok=True)
    log = LOGS / f"{name}.log"
    with log.open("wb") as output:
        process = subprocess.Popen(
            command,
            env={**os.environ, **env},
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
    try:
        yield Server(port, process, log)
    finally:
        for number in (signal.SIGTERM, signal.SIGKILL):
            stop(process, number)


def stop(process: subprocess.Popen[bytes], number: signal.Signals) -> None:
    with contextlib.suppress(ProcessLookupError):
        os.killpg(process.pid, number)
    with contextlib.suppress(subprocess.TimeoutExpired):
        process.wait(5)


def run_engine(
    name: str, port: int, flags: Sequence[str], env: Mapping[str, str]
) -> contextlib.AbstractContextManager[Server]:
    command = [VLLM, "serve", MODEL, "--served-model-name", MODEL, "--host", HOST]
    command += ["--port", str(port), *SERVE_FLAGS, *flags]
    return run_server(name, port, command, {**SERVE_ENV, **env})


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
        config = moriio_configs(mode, proxy_binary, hold, start)[role == "kv_consumer"]
        return config, {"PYTHONPATH": str(STAND_IN)}
    side_port = str(port + SIDE_CHANNEL_OFFSET)
    settings: dict[str, Any] = {"kv_role": role}
    if mode == "mooncake":
        settings["kv_connector"] = "MooncakeConnector"
        settings["kv_connector_extra_config"] = {"mooncake_protocol": "tcp"}
        return json.dumps(settings), {
            "VLLM_MOONCAKE_BOOTSTRAP_PORT": side_port,
            "LD_LIBRARY_PATH": str(HOME / "rdma"),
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
