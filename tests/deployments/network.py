"""The nodes of a cluster. Each is a network namespace, on a bridge in the guest's own."""

from dataclasses import dataclass

from .guest import run

HEAD = "10.77.0.254"


@dataclass(frozen=True)
class Node:
    number: int

    @property
    def name(self) -> str:
        return f"node{self.number}"

    @property
    def address(self) -> str:
        return f"10.77.0.{self.number}"

    def inside(self, line: str) -> str:
        # `ip netns exec` would hide the cgroups, by mounting /sys again.
        return f"nsenter --net=/run/netns/{self.name} {line}"


def create_nodes(count: int) -> list[Node]:
    run(f"ip link add lan up type bridge; ip address add {HEAD}/24 dev lan")
    nodes = [Node(number + 1) for number in range(count)]
    for node in nodes:
        run(f"""
            ip netns add {node.name}
            ip link add {node.name} up master lan type veth peer eth0 netns {node.name}
            ip -n {node.name} address add {node.address}/24 dev eth0
            ip -n {node.name} link set eth0 up
            ip -n {node.name} link set lo up
            ip -n {node.name} route add default via {HEAD}
            echo {node.address} {node.name} >> /etc/hosts
        """)
    return nodes
