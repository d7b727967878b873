"""Runs the proxy as llm-d's sidecar. The check plays the gateway."""

import contextlib
import dataclasses
import json
from collections.abc import Iterator, Sequence

from rig import engines
from rig.servers import HOST, Failure, Server, run_server

MODES = {
    f"sidecar-{mode}": mode for mode in ("nixl-pull", "mooncake", "moriio-read", "moriio-write")
}


def connector_flags(mode: str, proxy_binary: str) -> list[str]:
    """What an llm-d manifest says about the connector."""
    if mode == "mooncake":
        bootstrap = engines.PREFILL_PORT + engines.SIDE_CHANNEL_OFFSET
        return ["--kv-connector=mooncake", f"--mooncake-bootstrap-port={bootstrap}"]
    flags = ["--kv-connector=nixlv2"]
    if mode == "moriio-write":
        flags += ["--moriio-write-mode", f"--moriio-local-pod-ip={HOST}"]
        configs = engines.moriio_configs(mode, proxy_binary, engines.HOLD_SECONDS, 0)
        for role, config in zip(("prefill", "decode"), configs, strict=True):
            extra = json.loads(config)["kv_connector_extra_config"]
            flags += [
                f"--moriio-{role}-{kind}-port={extra[f'{kind}_port']}"
                for kind in ("handshake", "notify")
            ]
    return flags


@contextlib.contextmanager
def run(mode: str, proxy_binary: str, more_flags: Sequence[str]) -> Iterator[Server]:
    """Yields the sidecar. Each request to it names the prefill engine."""
    command = [proxy_binary, "sidecar", f"--port={engines.PROXY_PORT}", "--secure-proxy=false"]
    command += [
        f"--model-server-port={engines.DECODE_PORT}",
        f"--metrics-port={engines.PROXY_METRICS_PORT}",
    ]
    command += ["--ebpf=off", *connector_flags(mode, proxy_binary), *more_flags]
    with run_server(f"sidecar-{mode}", engines.PROXY_PORT, command) as server:
        server.wait_healthy(60)
        yield dataclasses.replace(
            server, headers={"x-prefiller-host-port": f"{HOST}:{engines.PREFILL_PORT}"}
        )


def check_passed_routes(proxy: Server, decode: Server) -> str:
    """The gateway chooses by these metrics, so they must be decode's own."""
    name, label = "prompt_tokens_by_source_total", 'source="external_kv_transfer"'
    if proxy.metric(name, label) != decode.metric(name, label):
        raise Failure("/metrics is not decode's")
    for path, body in (("/version", None), ("/tokenize", {"prompt": "Hello there"})):
        if (got := proxy.request(path, body)) != (expected := decode.request(path, body)):
            raise Failure(f"{path} gave {got}, but decode gives {expected}")
    return "/metrics, /version and /tokenize are decode's"
