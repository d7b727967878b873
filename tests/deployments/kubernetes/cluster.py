"""Starts the control plane in the guest's own network namespace, and the nodes in theirs."""

import json
import ssl
from pathlib import Path
from typing import Any
from urllib.request import Request, urlopen

from ..guest import HERE, LOGS, passed, run, start, until
from ..network import HEAD, Node, create_nodes
from .images import REGISTRY, WORKER_IMAGE

HOME = Path("/etc/kubernetes")
KUBECONFIG = Path("/root/.kube/config")
SERVICES, PODS = "10.96.0.0/24", "10.244.0.0/16"
CONTROLLERS = (
    "daemonset,deployment,replicaset,endpointslice,garbagecollector,nodelifecycle,"
    "serviceaccount,root-ca-cert-publisher"
)
CONTAINERD = f"""\
version = 2
[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = "{WORKER_IMAGE}"
cni.bin_dir = "/usr/lib/cni"
registry.mirrors."{REGISTRY}".endpoint = ["http://{REGISTRY}"]
"""


def get_text(path: str) -> str:
    """Reads from the API server. kubectl takes too long to start, to be used in each wait."""
    request = Request(f"https://{HEAD}:6443{path}", headers={"authorization": "Bearer admin"})
    with urlopen(request, context=ssl.create_default_context(cafile=HOME / "authority")) as answer:
        return str(answer.read().decode())


def get(path: str) -> Any:
    return json.loads(get_text(path))


def pods(label: str) -> list[Any]:
    """These include the pods that are terminating."""
    return list(get(f"/api/v1/namespaces/serving/pods?labelSelector={label}")["items"])


def is_ready(pod_or_node: Any) -> bool:
    conditions = pod_or_node["status"].get("conditions", [])
    return any((each["type"], each["status"]) == ("Ready", "True") for each in conditions)


def is_terminating(pod: Any) -> bool:
    return "deletionTimestamp" in pod["metadata"]


def until_ready(label: str, count: int) -> list[Any]:
    """Waits until this many pods are ready, and all others are terminating."""

    def look() -> list[Any] | None:
        staying = [pod for pod in pods(label) if not is_terminating(pod)]
        return staying if len(staying) == count and all(map(is_ready, staying)) else None

    return until(f"{count} pods with {label} are ready", look, every=2)


def service_address(name: str) -> str:
    service = get(f"/api/v1/namespaces/serving/services/{name}")["spec"]
    return f"{service['clusterIP']}:{service['ports'][0]['port']}"


def create(*objects: object) -> None:
    run("kubectl create --validate=false --filename -", "\n".join(map(json.dumps, objects)))


def pod_network(node: Node) -> str:
    return f"10.244.{node.number}.0/24"


def start_network() -> list[Node]:
    run("modprobe --all overlay br_netfilter")
    nodes = create_nodes(2)
    for node in nodes:
        run(f"ip route add {pod_network(node)} via {node.address}")
        for other in set(nodes) - {node}:
            run(f"ip -n {other.name} route add {pod_network(node)} via {node.address}")
    # The checks' own requests to a Service meet the first node's kube-proxy.
    run(f"ip route add {SERVICES} via {nodes[0].address}")
    return nodes


def start_control_plane() -> None:
    run(f"""
        mkdir -p {HOME} {KUBECONFIG.parent}
        echo admin,admin,1,system:masters > {HOME}/tokens
        cd {HOME}
        openssl ecparam -genkey -name prime256v1 -noout -out key
        openssl req -x509 -key key -subj /CN=authority -out authority
        openssl req -x509 -key key -subj /CN=guest -CA authority -CAkey key -out cert \
            -addext basicConstraints=CA:FALSE -addext subjectAltName=IP:{HEAD},IP:10.96.0.1
    """)
    server = {"server": f"https://{HEAD}:6443", "certificate-authority": f"{HOME}/authority"}
    context = {"cluster": "guest", "user": "admin", "namespace": "serving"}
    config = {
        "apiVersion": "v1",
        "kind": "Config",
        "current-context": "guest",
        "clusters": [{"name": "guest", "cluster": server}],
        "users": [{"name": "admin", "user": {"token": "admin"}}],
        "contexts": [{"name": "guest", "context": context}],
    }
    KUBECONFIG.write_text(json.dumps(config))
    start("etcd", "etcd --data-dir /run/etcd")
    start(
        "kube-apiserver",
        f"kube-apiserver --etcd-servers http://127.0.0.1:2379 --advertise-address {HEAD}"
        f" --tls-cert-file {HOME}/cert --tls-private-key-file {HOME}/key"
        f" --token-auth-file {HOME}/tokens --authorization-mode RBAC"
        f" --service-cluster-ip-range {SERVICES} --service-account-issuer guest"
        f" --service-account-signing-key-file {HOME}/key --service-account-key-file {HOME}/cert",
    )
    until("the API server is ready", lambda: get("/api/v1/namespaces/default/services/kubernetes"))
    common = f"--kubeconfig {KUBECONFIG} --leader-elect=false --secure-port 0"
    start("kube-scheduler", f"kube-scheduler {common}")
    start(
        "kube-controller-manager",
        f"kube-controller-manager {common} --root-ca-file {HOME}/authority"
        f" --controllers {CONTROLLERS}",
    )


def start_node(node: Node) -> None:
    addresses = {
        "type": "host-local",
        "subnet": pod_network(node),
        "routes": [{"dst": "0.0.0.0/0"}],
    }
    settings = {
        "cni/pods.conflist": {
            "cniVersion": "1.0.0",
            "name": "pods",
            "plugins": [{"type": "bridge", "isGateway": True, "ipam": addresses}],
        },
        "kubelet.json": {
            "apiVersion": "kubelet.config.k8s.io/v1beta1",
            "kind": "KubeletConfiguration",
            "cgroupRoot": f"/{node.name}",
            "tlsCertFile": f"{HOME}/cert",
            "tlsPrivateKeyFile": f"{HOME}/key",
            # The API server has no certificate of its own to show for `kubectl exec`.
            "authentication": {"anonymous": {"enabled": True}, "webhook": {"enabled": False}},
            "authorization": {"mode": "AlwaysAllow"},
            "podLogsDir": f"/nodes/{node.name}/var/log/pods",
        },
        "kube-proxy.json": {
            "apiVersion": "kubeproxy.config.k8s.io/v1alpha1",
            "kind": "KubeProxyConfiguration",
            "clientConnection": {"kubeconfig": str(KUBECONFIG)},
            "clusterCIDR": PODS,
            # Only the first network namespace may set the size of this table.
            "conntrack": {"maxPerCore": 0},
        },
    }
    home = HOME / node.name
    run(f"mkdir -p {home}/cni /etc/cni/net.d")
    for name, content in settings.items():
        (home / name).write_text(json.dumps(content))
    (home / "containerd.toml").write_text(CONTAINERD)
    script = f"sh {HERE}/kubernetes/node.sh {node.name} {home} {LOGS}"
    start(node.name, node.inside(f"unshare --mount --uts {script}"))


def start_cluster(nodes: list[Node]) -> None:
    start_control_plane()
    for node in nodes:
        start_node(node)
    # This is the level that the manual says the chart needs.
    labels = {"pod-security.kubernetes.io/enforce": "privileged"}
    create(
        {"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": "serving", "labels": labels}}
    )

    def ready_nodes() -> list[Any]:
        return [node for node in get("/api/v1/nodes")["items"] if is_ready(node)]

    until("the nodes are ready", lambda: len(ready_nodes()) == len(nodes), every=2)
    about = ready_nodes()[0]["status"]["nodeInfo"]
    versions = [
        about[key] for key in ("kubeletVersion", "containerRuntimeVersion", "kernelVersion")
    ]
    passed(f"{len(nodes)} nodes are ready, with {', '.join(versions)}")
