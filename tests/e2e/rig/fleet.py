"""A proxy and any number of engines that serve the generated model, in any shape."""

import contextlib
import itertools
import json
import shlex
import signal
import subprocess
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from rig import engines, generated_model
from rig.network import BRIDGE_HOST, LOOPBACK, Node
from rig.servers import HOST, Failure, Server, run_server, wait_until

FIRST_PORT, PORTS_PER_WORKER, RPC_OFFSET = 22200, 20, 5
PLAIN_PORT = 22090
FIRST_MORIIO_PORT, MORIIO_PORTS_PER_START = 26000, 100
PATIENCE = 600  # seconds, for what is sure to happen however busy the machine is
FLAGS = shlex.split(
    f"--served-model-name {generated_model.NAME} --kv-cache-memory-bytes 64000000"
    " --tool-call-parser hermes"  # which the Rust frontend has too
)


@dataclass(frozen=True)
class Worker:
    """One vLLM instance. Its number, which is unique in the fleet, chooses its ports."""

    role: Literal["prefill", "decode"]
    number: int
    tp: int = 1
    dp: int = 1
    nodes: Sequence[Node] = (LOOPBACK,)
    is_headless: bool = False  # whether only its first node has an API server
    release: str = engines.RELEASE
    weights: int = 0  # the generated model's seed
    kv_role: str | None = None  # for NIXL and Mooncake; by default that of its role
    flags: Sequence[str] = ()
    env: Mapping[str, str] = field(default_factory=dict)

    @property
    def port(self) -> int:
        return FIRST_PORT + PORTS_PER_WORKER * self.number

    @property
    def address(self) -> str:
        return f"{self.nodes[0].host}:{self.port}"

    def has_api(self, index: int) -> bool:
        return index == 0 or not self.is_headless

    def parallel_flags(self, index: int) -> list[str]:
        """The flags of the node with this index."""
        flags = f"--tensor-parallel-size {self.tp}"
        if self.dp > 1:
            flags += f" --data-parallel-size {self.dp}"
            flags += f" --data-parallel-rpc-port {self.port + RPC_OFFSET}"
            # vLLM runs DP ranks as one instance only if it believes that the model has experts.
            flags += """ --hf-overrides '{"num_experts": 2}'"""
            flags += " --api-server-count 1" if self.has_api(index) else " --headless"
            flags += " --distributed-executor-backend uni" if self.tp == 1 else ""
        if len(self.nodes) > 1:
            local = self.dp // len(self.nodes)
            flags += f" --data-parallel-size-local {local}"
            flags += f" --data-parallel-address {self.nodes[0].host}"
            flags += "" if self.is_headless else " --data-parallel-hybrid-lb"
            if index or not self.is_headless:
                flags += f" --data-parallel-start-rank {index * local}"
        return shlex.split(flags)


@contextlib.contextmanager
def run_plain(name: str, weights: int = 0, flags: Sequence[str] = ()) -> Iterator[Server]:
    """Yields a healthy engine without a connector."""
    model = str(generated_model.write(weights))
    with engines.run_engine(name, PLAIN_PORT, [*FLAGS, *flags], {}, model=model) as server:
        server.wait_healthy(PATIENCE)
        yield server


class Fleet(contextlib.ExitStack):
    """Everything that it starts is stopped on the way out."""

    proxy: Server

    def __init__(self, name: str, mode: str, proxy_binary: str, *, is_bridged: bool = False):
        super().__init__()
        self.name, self.mode, self.proxy_binary = name, mode, proxy_binary
        self.discovery = f"{BRIDGE_HOST if is_bridged else HOST}:{engines.DISCOVERY_PORT}"
        self.running: dict[int, tuple[Worker, list[Server]]] = {}
        self.starts = itertools.count()

    def launch(self, workers: Sequence[Worker], proxy_flags: Sequence[str]) -> None:
        """Starts these workers and the proxy, and returns once the proxy has admitted them all."""
        self.start(*workers)
        connector = self.mode.partition("-")[0]
        command = [self.proxy_binary, *engines.LISTEN_FLAGS, "--vllm-pd-disaggregation"]
        command += ["--kv-connector", connector, "--routing-headers"]
        if connector == "moriio":
            command += ["--vllm-discovery-address", self.discovery]
        for worker in workers:
            command += self.flags_that_name(worker)
        if connector != "moriio":
            for role, size in {worker.role: worker.dp for worker in workers}.items():
                command += [f"--{role}-dp-size", str(size)]
        self.proxy = self.enter_context(
            run_server(f"{self.name}-proxy", engines.PROXY_PORT, [*command, *proxy_flags])
        )
        self.proxy.wait_healthy(PATIENCE)
        self.wait_admitted(*workers)

    def flags_that_name(self, worker: Worker) -> list[str]:
        if self.mode.startswith("moriio"):
            nodes = [
                f"{node.host}:{worker.port}" if worker.has_api(index) else node.host
                for index, node in enumerate(worker.nodes)
            ]
            return ["--moriio-nodes", ",".join(nodes)] if len(nodes) > 1 else []
        flags = [f"--{worker.role}", f"http://{worker.address}"]
        if (self.mode, worker.role) == ("mooncake", "prefill"):
            flags.append(str(worker.port + engines.SIDE_CHANNEL_OFFSET))
        return flags

    def connectors(self, workers: Sequence[Worker], start: int) -> list[tuple[str, dict[str, str]]]:
        """The settings of each node of each worker. Prefill workers must come first."""
        if not self.mode.startswith("moriio"):
            roles = {"prefill": "kv_producer", "decode": "kv_consumer"}
            return [
                engines.named_connector(self.mode, w.kv_role or roles[w.role], w.port)
                for w in workers
            ]
        flags = f"worker-config --mode {self.mode.partition('-')[2]} --proxy {self.discovery}"
        flags += f" --start 0 --first-port {FIRST_MORIIO_PORT + MORIIO_PORTS_PER_START * start}"
        for worker in workers:
            flags += f" --{worker.role} {worker.address},tp={worker.tp},dp={worker.dp}"
            flags += "".join(f",node={node.host}" for node in worker.nodes[1:])
        output = subprocess.check_output([self.proxy_binary, *flags.split()], text=True)
        return [(config, {}) for config in output.splitlines()]

    def start(self, *workers: Worker) -> None:
        """Starts workers that have the same weights, and returns once they are healthy."""
        [weights] = {worker.weights for worker in workers}
        model, start = str(generated_model.write(weights)), next(self.starts)
        connectors = iter(self.connectors(workers, start))
        for worker in workers:
            self.running[worker.number] = worker, []
            for index, node in enumerate(worker.nodes):
                config, env = next(connectors)
                flags = [*FLAGS, "--kv-transfer-config", config, *worker.parallel_flags(index)]
                engine = engines.run_engine(
                    f"{self.name}-{worker.role}-{worker.number}-node-{index}-start-{start}",
                    worker.port,
                    [*flags, *worker.flags],
                    {**env, **worker.env},
                    model=model,
                    release=worker.release,
                    node=node,
                )
                self.running[worker.number][1].append(self.enter_context(engine))
        for server in self.servers():
            server.wait_healthy(PATIENCE)

    def add(self, worker: Worker) -> None:
        """Starts one more worker behind the running proxy."""
        self.start(worker)
        if not self.mode.startswith("moriio"):
            entry = {"url": f"http://{worker.address}", "worker_type": worker.role}
            self.proxy.request("/workers", entry)

    def stop(self, worker: Worker) -> None:
        for server in self.running.pop(worker.number)[1]:
            server.process.end()

    def __exit__(self, *exception: Any) -> None:
        """Nothing is checked after this, so the engines need not shut down in good order."""
        for _, servers in self.running.values():
            for server in servers:
                server.process.stop(signal.SIGKILL)
        super().__exit__(*exception)

    def servers(self, role: str | None = None) -> list[Server]:
        """The API servers of the running workers."""
        return [
            server
            for worker, servers in self.running.values()
            for index, server in enumerate(servers)
            if worker.has_api(index) and role in (None, worker.role)
        ]

    def entries(self, worker: Worker) -> list[dict[str, Any]]:
        """What `GET /workers` says of each rank of a worker."""
        listed = json.loads(self.proxy.request("/workers"))["workers"]
        return [entry for entry in listed if f":{worker.port}" in entry["url"]]

    def wait_admitted(self, *workers: Worker) -> None:
        def is_admitted(worker: Worker) -> bool:
            return [entry["is_healthy"] for entry in self.entries(worker)] == [True] * worker.dp

        if not wait_until(lambda: all(map(is_admitted, workers)), PATIENCE):
            raise Failure(f"the proxy does not admit all workers: {self.proxy.request('/workers')}")
