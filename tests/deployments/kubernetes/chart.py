"""The chart with its example workers, from `helm install` to `helm uninstall`."""

import json
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from ..guest import (
    CHECKOUT,
    NET_ADMIN_AND_BPF,
    capabilities,
    expect,
    passed,
    process_status,
    run,
    until,
)
from ..network import Node
from ..traffic import Server, complete, expect_transfers, load, open_stream
from .cluster import get, get_text, is_terminating, pods, service_address, until_ready
from .images import REGISTRY, WORKER_IMAGE

DAEMONS = "app.kubernetes.io/name=pdproxy"
LEASES = "/apis/coordination.k8s.io/v1/namespaces/serving/leases"
VALUES = {
    "image": {"repository": f"{REGISTRY}/pdproxy"},
    "ports": {"clients": 28000, "discovery": 28001},
    "ebpf": "require",
    # The guest has one processor, and an upgrade puts two daemons on a node.
    "resources": {"requests": {"cpu": "100m"}},
    "exampleWorkers": {"enabled": True, "image": WORKER_IMAGE, "resources": {"limits": None}},
}


def helm_upgrade(settings: str = "") -> None:
    chart = f"{CHECKOUT}/deploy/chart"
    line = f"helm upgrade --install pdproxy {chart} --disable-openapi-validation --values -"
    run(f"{line} {settings}", json.dumps(VALUES))


def names(listed: list[Any]) -> set[str]:
    return {pod["metadata"]["name"] for pod in listed}


def process_of(pod: Any) -> int:
    container = pod["status"]["containerStatuses"][0]["containerID"].rpartition("/")[2]
    (cgroup,) = Path("/sys/fs/cgroup", pod["spec"]["nodeName"]).glob(f"**/{container}")
    # A probe may be running there too.
    return min(map(int, (cgroup / "cgroup.procs").read_text().split()))


def metrics_of(pod: Any) -> Server:
    return Server(f"{pod['status']['hostIP']}:29000")


def restarts(pod: Any) -> int:
    return int(pod["status"]["containerStatuses"][0]["restartCount"])


def until_stopping(pod: Any) -> None:
    log = f"/api/v1/namespaces/serving/pods/{pod['metadata']['name']}/log"
    until("the pod has had SIGTERM", lambda: "shutting down" in get_text(log), every=2)


def worker(role: str) -> Server:
    (pod,) = pods(f"pdproxy/role={role}")
    port = pod["spec"]["containers"][0]["ports"][0]["containerPort"]
    return Server(f"{pod['status']['hostIP']}:{port}")


def expect_confined(pod: Any, wanted: set[int]) -> None:
    process = process_of(pod)
    status = process_status(process)
    expect((set(status["Uid"].split()), status["Seccomp"]), ({"65532"}, "2"))
    expect(capabilities(process), wanted)
    expect(status["NoNewPrivs"], "0" if wanted else "1")
    expect(run(f"findmnt --task {process} --noheadings --output vfs-options /")[:3], "ro,")
    expect(metrics_of(pod).metric("pdproxy_ebpf_attached"), 3 if wanted else 0)


class Release:
    def __init__(self, nodes: list[Node]) -> None:
        helm_upgrade()
        self.daemons = [Server(f"{node.address}:28000") for node in nodes]
        self.service = Server(service_address("pdproxy"))

    def until_replaced(self, old: set[str]) -> list[Any]:
        def are_terminating() -> bool:
            return all(is_terminating(pod) for pod in pods(DAEMONS) if names([pod]) <= old)

        until("the old pods are told to stop", are_terminating, every=2)
        return until_ready(DAEMONS, len(self.daemons))

    def until_gone(self, old: set[str]) -> None:
        until("the old pods are gone", lambda: not names(pods(DAEMONS)) & old, every=2)

    def check_install(self) -> None:
        for pod in until_ready(DAEMONS, len(self.daemons)):
            expect_confined(pod, NET_ADMIN_AND_BPF)
            expect(restarts(pod), 0)
        self.service.until_healthy()
        for server in [self.service, *self.daemons]:
            complete(server)
        for pod in pods(DAEMONS):
            assert metrics_of(pod).metric("pdproxy_ebpf_worker_bytes_total") > 0
            expect(metrics_of(pod).metric("pdproxy_peers_connected"), len(self.daemons) - 1)
        expect_transfers(worker("prefill"), worker("decode"))
        passed("the pods run confined, attach their eBPF programs and serve through the Service")

        status = run("kubectl exec daemonset/pdproxy -- pdproxy status")
        assert worker("decode").address in status, status
        passed("`pdproxy status` works in a pod")

    def check_upgrade(self, settings: str, wanted: set[int]) -> None:
        old = pods(DAEMONS)
        with load(self.service) as tally:
            with ExitStack() as streams:
                for server in [self.service, *self.daemons]:
                    streams.enter_context(open_stream(server))
                helm_upgrade(settings)
                new = self.until_replaced(names(old))
                for pod in old:
                    until_stopping(pod)
            self.until_gone(names(old))
        for pod in new:
            expect_confined(pod, wanted)
            expect(restarts(pod), 0)
        passed(f"an upgrade with `{settings}` cuts none of {tally.served} streams")

    def check_config(self) -> None:
        client = Server(self.service.address, {"x-own": "mine"})
        with client.accepted("POST /v1/completions", {"prompt": "Hi", "max_tokens": 1}) as answer:
            expect(answer.headers["x-request-id"], "mine")
        passed("a key of `config` has reached the pods")

    def check_crash(self) -> None:
        for pod in pods(DAEMONS):
            run(f"kill -KILL {process_of(pod)}")
        until("both restart", lambda: all(restarts(pod) == 1 for pod in pods(DAEMONS)), every=2)
        for daemon in self.daemons:
            daemon.until_healthy()
            complete(daemon)
        passed("killed containers are restarted, and serve")

    def check_worker_stop(self) -> None:
        address = worker("decode").address
        with open_stream(self.daemons[0]):
            run("kubectl delete pod pdproxy-decode --wait=false")
            until(
                "the hook drains the worker",
                lambda: self.daemons[0].call(f"GET /workers/{address}")["state"] == "drained",
            )
        until("the worker is gone", lambda: not pods("pdproxy/role=decode"), every=2)
        passed("an example worker's preStop hook drains it, and waits for its stream")

    def check_uninstall(self) -> None:
        run("helm uninstall pdproxy")
        until("no pod is left", lambda: not pods(""), every=2)
        until("no Lease is left", lambda: not get(LEASES)["items"], every=2)
        passed("an uninstall leaves no pod and no Lease")


def check(nodes: list[Node]) -> None:
    release = Release(nodes)
    release.check_install()
    release.check_upgrade("--set image.tag=next", NET_ADMIN_AND_BPF)
    release.check_upgrade("--set ebpf=off,config.request-id-headers=x-own", set())
    release.check_config()
    release.check_crash()
    release.check_worker_stop()
    release.check_uninstall()
