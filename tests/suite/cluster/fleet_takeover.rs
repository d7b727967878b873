//! Takeovers between daemons that have a `--kubernetes-fleet`. None of them reaches an API server.

use std::{fs, process::Command};

use tempfile::TempDir;

use crate::{
    cluster::takeover::{offer_from, successor},
    support::{api_server::kubeconfig, *},
};

struct Daemons {
    folder: TempDir,
    api_port: u16,
}

impl Daemons {
    fn new() -> Self {
        Self {
            folder: tempfile::tempdir().unwrap(),
            api_port: free_ports(1),
        }
    }

    fn command(&self, namespace: &str, fleet: &str, node: &str) -> Command {
        let path = kubeconfig(self.folder.path(), self.api_port, "none", None);
        let config = fs::read_to_string(&path).unwrap();
        fs::write(
            &path,
            config.replace("\"serving\"", &format!("{namespace:?}")),
        )
        .unwrap();
        let mut command = binary();
        command.env("KUBECONFIG", path);
        command.args(["--kubernetes-fleet", fleet, "--node-name", node]);
        command
    }

    async fn first(&self) -> Cluster {
        let layout = Layout::new(Mode::Read, &[""], &["--step-ms 20"]);
        let command = self.command("serving", "first", "a");
        Cluster::launch(command, layout, "").await.ready().await
    }
}

#[tokio::test]
async fn a_daemon_does_not_take_over_from_another_fleet() {
    let daemons = Daemons::new();
    let cluster = daemons.first().await;
    assert_eq!(offer_from(&cluster.proxy)["fleet_name"], "serving/first");
    for (namespace, fleet) in [("serving", "second"), ("staging", "first")] {
        let command = daemons.command(namespace, fleet, "a");
        let mut other = Proxy::spawn(command, cluster.proxy.ports, "--takeover").process;
        assert_eq!(other.exit().await.code(), Some(1));
        let complaint = format!("is in the fleet serving/first, not {namespace}/{fleet}");
        assert!(other.log().contains(&complaint), "{}", other.log());
    }
    cluster.assert_serves(Api::Chat, true).await;
    assert!(!cluster.proxy.process.log().contains("draining"));

    // A proxy can still leave its fleet in a takeover, and join another in the next.
    let _alone = successor(binary(), cluster.proxy.ports, "").await;
    successor(
        daemons.command("serving", "second", "a"),
        cluster.proxy.ports,
        "",
    )
    .await;
}

#[tokio::test]
async fn a_daemon_finds_its_predecessor_when_the_client_port_changes() {
    let daemons = Daemons::new();
    let mut cluster = daemons.first().await;
    let body = request_body(Api::Completions, "a", 1_000_000, true);
    let _stream = cluster.proxy.post("/v1/completions", &body).await;
    let same_daemon = || daemons.command("serving", "first", "a");
    let moved = || Ports {
        clients: Ports::free().clients,
        ..cluster.proxy.ports
    };

    let mut duplicate = Proxy::spawn(same_daemon(), Ports::free(), "").process;
    assert_eq!(duplicate.exit().await.code(), Some(1));
    assert!(
        duplicate
            .log()
            .contains("has a daemon on this node already")
    );
    let other_node = successor(daemons.command("serving", "first", "b"), Ports::free(), "").await;
    assert!(!other_node.process.log().contains("taking over"));

    // The second passes the ports on and exits, which the first must not take for a death.
    let mut second = successor(same_daemon(), moved(), "").await;
    let third = successor(same_daemon(), moved(), "").await;
    assert!(second.process.exit().await.success());
    let first = std::mem::replace(&mut cluster.proxy, third);
    cluster.assert_serves(Api::Chat, true).await;
    assert!(!first.process.log().contains("serves again"));

    cluster.proxy = first;
    cluster.proxy.process.logs("serves again").await;
    cluster.assert_serves(Api::Chat, true).await;
}
