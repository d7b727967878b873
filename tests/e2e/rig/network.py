"""The rig's private network: loopback, and further nodes on a bridge."""

import contextlib
import os
import subprocess
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from rig.servers import HOST, Failure, wait_until

SUBNET = "10.213.0"  # the stand-in for mori knows it too
BRIDGE_HOST = f"{SUBNET}.254"


@dataclass(frozen=True)
class Node:
    host: str
    interface: str
    namespace: str | None = None


LOOPBACK = Node(HOST, "lo")


def ip(*commands: str, namespace: str = "/proc/self/ns/net") -> None:
    command = ["nsenter", f"--net={namespace}", "ip", "-batch", "-"]
    subprocess.run(command, input="\n".join(commands), text=True, check=True)


def prepare() -> None:
    if Path("/proc/net/route").read_text().splitlines()[1:]:
        sys.exit("FAIL: not in a private network namespace; use `cargo xtask e2e`")
    ip("link set lo up")


@contextlib.contextmanager
def bridged_node(number: int) -> Iterator[Node]:
    """The namespace lasts as long as a `cat` in it, which ends when its input is closed."""
    with subprocess.Popen(["unshare", "--net", "cat"], stdin=subprocess.PIPE) as holder:
        namespace, host = f"/proc/{holder.pid}/ns/net", f"{SUBNET}.{number}"
        if not wait_until(lambda: not os.path.samefile(namespace, "/proc/self/ns/net"), 60):
            raise Failure("no network namespace was made")
        link = f"node{holder.pid}"
        ip(
            f"link add {link} type veth peer name eth0 netns {holder.pid}",
            f"link set {link} master nodes up",
        )
        addressing = f"address add {host}/24 dev eth0"
        ip("link set lo up", addressing, "link set eth0 up", namespace=namespace)
        yield Node(host, "eth0", namespace)


@contextlib.contextmanager
def two_nodes() -> Iterator[tuple[Node, Node]]:
    """Yields two nodes, which reach each other and the rig at BRIDGE_HOST, and nothing else."""
    ip("link add nodes type bridge", f"address add {BRIDGE_HOST}/24 dev nodes", "link set nodes up")
    try:
        with bridged_node(1) as first, bridged_node(2) as second:
            yield first, second
    finally:
        ip("link delete nodes")
