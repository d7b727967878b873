"""The chart and both images, on two nodes with a real kubelet, containerd and kube-proxy."""

from ..guest import LOGS, run
from . import chart, cluster, images, sidecar


def check() -> None:
    nodes = cluster.start_network()
    images.push_all()
    cluster.start_cluster(nodes)
    try:
        chart.check(nodes)
        sidecar.check()
    finally:
        run(f"kubectl get events --sort-by .lastTimestamp > {LOGS}/events.log")
        run(f"kubectl describe pods > {LOGS}/pods.log")
