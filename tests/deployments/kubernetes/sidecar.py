"""The sidecar's image in a decode pod of llm-d's shape. The checks play the gateway."""

from pathlib import Path
from typing import Any

from ..guest import CHECKOUT, expect, passed, run, until
from ..network import HEAD
from ..traffic import STEP_MS, Server, complete, expect_transfers, load, open_stream
from .cluster import create, get, is_terminating, pods, service_address, until_ready
from .images import REGISTRY, WORKER_IMAGE, version

GROUP = "inference.networking.k8s.io"
HEADER = "x-prefiller-host-port"
# The kubelet stops the worker before its sidecar, so the worker must wait for the streams.
UNTIL_IDLE = """
    sleep 5
    while curl --silent "$POD_IP:8200/metrics" | grep '^vllm:num_requests_running.* [1-9]'; do
        sleep 1
    done
"""


def worker(role: str, host: str) -> dict[str, Any]:
    line = (
        f"pdproxy-sim --role {role} --mode nixl-pull --host {host} --port 8200 --step-ms {STEP_MS}"
    )
    # The sidecar reaches its worker on loopback, and other workers reach it at the pod's address.
    line += " --nodes $POD_IP"
    return {
        "name": "vllm",
        "image": WORKER_IMAGE,
        "command": ["bash", "-c", f"{line} & trap 'kill $!' TERM; wait"],
        "env": [{"name": "POD_IP", "valueFrom": {"fieldRef": {"fieldPath": "status.podIP"}}}],
        "readinessProbe": {"httpGet": {"path": "/health", "port": 8200}, "periodSeconds": 2},
        "lifecycle": {"preStop": {"exec": {"command": ["bash", "-c", UNTIL_IDLE]}}},
    }


def deployment(role: str, pod: dict[str, Any]) -> object:
    labels = {"role": role, "pool": "chat"}
    template = {
        "metadata": {"labels": labels},
        "spec": pod | {"terminationGracePeriodSeconds": 600},
    }
    return {
        "apiVersion": "apps/v1",
        "kind": "Deployment",
        "metadata": {"name": role},
        "spec": {"selector": {"matchLabels": labels}, "template": template},
    }


def create_pool() -> None:
    schema = {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}}
    approval = {"api-approved.kubernetes.io": "unapproved, for a test"}
    create(
        {
            "apiVersion": "apiextensions.k8s.io/v1",
            "kind": "CustomResourceDefinition",
            "metadata": {"name": f"inferencepools.{GROUP}", "annotations": approval},
            "spec": {
                "group": GROUP,
                "scope": "Namespaced",
                "names": {"plural": "inferencepools", "kind": "InferencePool"},
                "versions": [{"name": "v1", "served": True, "storage": True, "schema": schema}],
            },
        }
    )
    until("pools are served", lambda: get(f"/apis/{GROUP}/v1/inferencepools"))
    create(
        {
            "apiVersion": f"{GROUP}/v1",
            "kind": "InferencePool",
            "metadata": {"name": "chat"},
            "spec": {"selector": {"matchLabels": {"pool": "chat"}}},
        }
    )
    run(f"kubectl create --validate=false --filename {CHECKOUT}/deploy/llm-d/rbac.yaml")


def create_workers() -> None:
    sidecar = {
        "name": "routing-proxy",
        "image": f"{REGISTRY}/pdproxy-sidecar:next",
        "args": ["--secure-proxy=false", "--inference-pool=serving/chat"],
        "restartPolicy": "Always",
        "securityContext": {
            "runAsNonRoot": True,
            "allowPrivilegeEscalation": False,
            "readOnlyRootFilesystem": True,
            "capabilities": {"drop": ["ALL"]},
            "seccompProfile": {"type": "RuntimeDefault"},
        },
    }
    decode = {
        "serviceAccountName": "pdproxy-sidecar",
        "initContainers": [sidecar],
        "containers": [worker("decode", "0.0.0.0")],
    }
    create(
        deployment("prefill", {"containers": [worker("prefill", "$POD_IP")]}),
        deployment("decode", decode),
        {
            "apiVersion": "v1",
            "kind": "Service",
            "metadata": {"name": "decode"},
            "spec": {"selector": {"role": "decode"}, "ports": [{"port": 80, "targetPort": 8000}]},
        },
    )


def worker_in(pod: Any) -> Server:
    return Server(f"{pod['status']['podIP']}:8200")


def check_upgrade(gateway: Server) -> Any:
    (old,) = pods("role=decode")
    patch = Path(CHECKOUT, "deploy/llm-d/decode-patch.yaml").read_text()
    patch = patch.replace("image: ", f"image: {REGISTRY}/")
    with load(gateway) as tally:
        with open_stream(gateway):
            run("kubectl patch deployment decode --patch-file /dev/stdin", patch)
            until("the old pod stops", lambda: any(map(is_terminating, pods("role=decode"))), 2)
            (new,) = until_ready("role=decode", 1)
            until("the new pod serves", lambda: worker_in(new).metric("sim_transfers_total") > 20)
        until("the old pod is gone", lambda: len(pods("role=decode")) == 1, every=2)
    assert new["metadata"]["name"] != old["metadata"]["name"]
    (sidecar,) = new["status"]["initContainerStatuses"]
    expect(new["spec"]["initContainers"][0]["image"], f"{REGISTRY}/pdproxy-sidecar:{version()}")
    expect(sidecar["restartCount"], 0)
    passed(f"the patch rolls the sidecar out, and cuts none of {tally.served} streams")
    return new


def check() -> None:
    create_pool()
    create_workers()
    prefill, decode = (
        worker_in(until_ready(f"role={role}", 1)[0]) for role in ("prefill", "decode")
    )
    gateway = Server(service_address("decode"), {HEADER: prefill.address})
    gateway.until_healthy()
    complete(gateway)
    expect_transfers(prefill, decode)
    outside = Server(gateway.address, {HEADER: f"{HEAD}:8200"})
    expect(outside.status("POST /v1/completions", {"model": "sim", "prompt": "Hello"}), 403)
    passed("the sidecar serves through a Service with no privileges, and only from its pool")
    expect_transfers(prefill, worker_in(check_upgrade(gateway)))
