//! The cluster's hosts. Each is a network namespace, and a bridge on the control plane's host joins
//! them. None has a route to anywhere else.

use std::net::{Ipv4Addr, SocketAddr};

use crate::support::{netns::Netns, *};

pub struct Node {
    pub name: &'static str,
    pub address: Ipv4Addr,
    pub host: Netns,
}

pub struct Network {
    pub control: Netns,
    pub nodes: [Node; 2],
}

impl Network {
    pub fn create() -> Self {
        let control = Netns::create();
        control.run(
            "ip link add br0 type bridge; ip address add 10.77.0.1/24 dev br0; ip link set br0 up",
        );
        let nodes = [("node-a", 2), ("node-b", 3)].map(|(name, number)| {
            let (host, address) = (Netns::create(), Ipv4Addr::new(10, 77, 0, number));
            control.cable(&host, name);
            control.run(&format!("ip link set {name} master br0"));
            // The chart's default discovery port is an ephemeral one.
            host.run(&format!(
                "ip address add {address}/24 dev {name}; echo 36367 > /proc/sys/net/ipv4/ip_local_reserved_ports"
            ));
            Node { name, address, host }
        });
        Self { control, nodes }
    }
}

impl Node {
    /// Starts a MoRI-IO worker on this node's host network, which registers with the node's daemon.
    pub fn start_worker(&self, role: Role, discovery_port: u16) -> Sim {
        let flags = format!(
            "--host {0} --register {0}:{discovery_port} --step-ms 20",
            self.address
        );
        let config = SimConfig {
            record: false,
            ..worker(role, Mode::Write, &flags)
        };
        self.host.inside(|| Sim::start(config)).unwrap()
    }

    /// Sends one request from the node itself.
    pub async fn send(&self, to: impl Into<SocketAddr>, line: &str) -> std::io::Result<Reply> {
        let stream = self
            .host
            .inside(|| std::net::TcpStream::connect(to.into()))?;
        stream.set_nonblocking(true)?;
        let mut client = Client::over(tokio::net::TcpStream::from_std(stream)?).await?;
        client.send(line, &[], "").await
    }
}
