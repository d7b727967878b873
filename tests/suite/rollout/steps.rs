//! The life of a release, from `helm install` to `helm uninstall`.
//!
//! One node has the prefill worker and the other has the decode worker, so every request depends on
//! both daemons.

use std::{collections::BTreeSet, net::Ipv4Addr, time::Duration};

use futures_util::future::join_all;
use tokio::time::sleep;

use super::{
    control_plane::{ControlPlane, PODS},
    kubelet,
    load::Load,
    network::{Network, Node},
    pod::Runtime,
};
use crate::support::*;

const LEASES: &str = "/apis/coordination.k8s.io/v1/namespaces/serving/leases";
const DEFAULT_PORT: u16 = 30000;
const NEW_PORT: u16 = 28000;
const SECOND_PORT: u16 = 28100;

struct Steps<'a> {
    api: &'a ControlPlane,
    nodes: &'a [Node; 2],
    runtime: &'a Runtime,
    load: &'a Load,
}

#[tokio::test]
async fn no_request_to_a_ready_endpoint_fails_from_install_to_uninstall() {
    let Some(cgroup) = privileged() else { return };
    let network = Network::create();
    let _inside = network.control.enter();
    let Some(api) = &ControlPlane::start().await else {
        return;
    };
    let (nodes, runtime, load) = (&network.nodes, &Runtime::new(cgroup), &Load::default());
    join_all(nodes.iter().map(|node| kubelet::register(api, node))).await;

    let steps = Steps {
        api,
        nodes,
        runtime,
        load,
    };
    let scenario = async {
        let first_workers = steps.start_workers(36367);
        steps.install().await;
        load.fewest_ready.set(nodes.len());
        steps.upgrade().await;
        steps.upgrade_to_pods_that_never_become_ready().await;
        steps.roll_back().await;
        steps.change_ports().await;
        assert_eq!(
            load.fewest_ready.get(),
            nodes.len(),
            "a node left the Service"
        );
        steps.delete_a_pod().await;
        let second_workers = steps.start_workers(SECOND_PORT + 1);
        steps
            .install_a_second_release([&first_workers, &second_workers])
            .await;
        steps.route_on_one_node().await;
        steps.uninstall().await;
        for sim in first_workers.iter().chain(&second_workers) {
            assert_eq!(sim.observed().take_violations(), [""; 0]);
        }
    };
    tokio::select! {
        () = scenario => println!("{} requests were served", load.total_served()),
        _ = join_all(nodes.iter().map(|node| kubelet::run(api, runtime, node))) => unreachable!(),
        () = load.run(api) => unreachable!(),
    }
}

impl Steps<'_> {
    async fn install(&self) {
        self.apply("pdproxy", "").await;
        self.until_rolled_out("pdproxy", &[DEFAULT_PORT]).await;

        // `kubectl port-forward` connects to loopback, which gives no rights of its own.
        let (node, edit) = (&self.nodes[0], "POST /workers/http://unknown:1/drain");
        for (address, line, status) in [
            ((Ipv4Addr::LOCALHOST, 29000), "GET /metrics", 200),
            ((Ipv4Addr::LOCALHOST, DEFAULT_PORT), edit, 403),
            ((node.address, DEFAULT_PORT), edit, 403),
        ] {
            assert_eq!(node.send(address, line).await.unwrap().status, status);
        }
        let key = &self.api.secret("pdproxy-keys").await["PDPROXY_ADMIN_API_KEY"];
        let mut drain = command(&format!(
            "{BINARY} drain unknown:1 --proxy 127.0.0.1:{DEFAULT_PORT}"
        ));
        drain.env("PDPROXY_ADMIN_API_KEY", key);
        node.host
            .inside(|| Process::start(drain))
            .logs("Worker unknown:1 not found")
            .await;
        for node in self.nodes {
            until("the daemons exchange hints", async || {
                let reply = node.send((node.address, 29000), "GET /metrics").await;
                let metrics = reply.unwrap().text().await;
                metrics.contains("\npdproxy_peers_connected 1\n")
            })
            .await;
        }
    }

    async fn upgrade(&self) {
        let (old, keys) = (
            self.pod_names("pdproxy").await,
            self.api.secret("pdproxy-keys").await,
        );
        self.apply("pdproxy", "image.tag=next").await;
        assert_eq!(self.api.secret("pdproxy-keys").await, keys);
        self.until_rolled_out("pdproxy", &[DEFAULT_PORT]).await;
        assert!(self.pod_names("pdproxy").await.is_disjoint(&old));
    }

    async fn upgrade_to_pods_that_never_become_ready(&self) {
        let old = self.pod_names("pdproxy").await;
        let flags = "extraArgs={--health-check-endpoint=/nowhere,--takeover-wait-secs=3}";
        self.apply("pdproxy", flags).await;
        self.until_crashes(2, "did not become ready").await;

        self.api.helm("rollback pdproxy").await;
        self.until_pods("pdproxy", self.nodes.len()).await;
        self.runtime.crashes.take();
        self.until_rolled_out("pdproxy", &[DEFAULT_PORT]).await;
        assert_eq!(self.pod_names("pdproxy").await, old);
    }

    async fn roll_back(&self) {
        let old = self.pod_names("pdproxy").await;
        self.api.helm("rollback pdproxy 1").await;
        self.until_rolled_out("pdproxy", &[DEFAULT_PORT]).await;
        assert!(self.pod_names("pdproxy").await.is_disjoint(&old));
    }

    async fn change_ports(&self) {
        let ports = format!("ports.clients={NEW_PORT},ports.metrics={}", NEW_PORT + 2);
        let notes = self.apply("pdproxy", &ports).await;
        assert!(
            notes.contains("The Service still uses port 30000"),
            "{notes}"
        );
        self.until_rolled_out("pdproxy", &[DEFAULT_PORT]).await;
        for _ in ["the Service moves", "the old port closes"] {
            let notes = self.apply("pdproxy", &ports).await;
            assert!(!notes.contains("The Service still uses"), "{notes}");
            self.until_rolled_out("pdproxy", &[NEW_PORT]).await;
        }
        for node in self.nodes {
            let old_port = node.send((node.address, DEFAULT_PORT), "GET /health").await;
            assert!(old_port.is_err());
        }
    }

    /// The clients go on using the pod for a while, which its `preStop` hook allows for.
    async fn delete_a_pod(&self) {
        let name = self.pod_names("pdproxy").await.pop_first().unwrap();
        self.api
            .call(&format!("DELETE {PODS}/{name}"), Value::Null)
            .await;
        until("the pod is gone", async || {
            !self.pod_names("pdproxy").await.contains(&name)
        })
        .await;
        self.until_rolled_out("pdproxy", &[NEW_PORT]).await;
    }

    async fn install_a_second_release(&self, workers: [&[Sim; 2]; 2]) {
        let name = "second-pdproxy";
        self.apply(
            name,
            &format!("ports.clients={NEW_PORT},ports.metrics={}", NEW_PORT + 2),
        )
        .await;
        self.until_crashes(
            2,
            "is in the fleet serving/pdproxy, not serving/second-pdproxy",
        )
        .await;
        self.api.helm(&format!("uninstall {name}")).await;
        self.until_pods(name, 0).await;
        self.runtime.crashes.take();

        let [clients, discovery, metrics] = [0, 1, 2].map(|offset| SECOND_PORT + offset);
        self.apply(
            name,
            &format!("ports.clients={clients},ports.discovery={discovery},ports.metrics={metrics}"),
        )
        .await;
        self.until_rolled_out(name, &[NEW_PORT, SECOND_PORT]).await;
        let node = &self.nodes[0];
        for (port, own) in [NEW_PORT, SECOND_PORT].into_iter().zip(workers) {
            let reply = node.send((node.address, port), "GET /workers").await;
            let listed = reply.unwrap().json().await["workers"].take();
            let urls = listed
                .as_array()
                .unwrap()
                .iter()
                .map(|worker| worker["url"].as_str().unwrap());
            assert_eq!(
                urls.collect::<Vec<_>>(),
                own.each_ref()
                    .map(|sim| format!("http://{}", sim.config.address()))
            );
        }
    }

    /// The other node's worker must stay in the fleet, or no request could be served.
    async fn route_on_one_node(&self) {
        let [routing, other] = self.nodes;
        let label = json!({"metadata": {"labels": {"routes": "true"}}});
        let patch = format!("PATCH /api/v1/nodes/{}", routing.name);
        self.api.call(&patch, label).await;
        let old = self.pod_names("pdproxy").await;
        let ports = format!("ports.clients={NEW_PORT},ports.metrics={}", NEW_PORT + 2);
        let settings = format!("{ports},routingNodeSelector.routes=true");
        self.apply("pdproxy", &settings).await;
        until("each node has a new pod and no other", async || {
            assert_eq!(*self.runtime.crashes.borrow(), [""; 0]);
            let pods = self.pod_names("pdproxy").await;
            pods.len() == 2 && pods.is_disjoint(&old)
        })
        .await;
        let pods = self.pod_names("pdproxy").await;
        assert_eq!(pods.iter().filter(|pod| pod.contains("-local-")).count(), 1);
        let endpoints = [
            (routing, NEW_PORT),
            (routing, SECOND_PORT),
            (other, SECOND_PORT),
        ];
        let endpoints = endpoints.map(|(node, port)| (node.address, port).into());
        self.load.until_served_by(endpoints.into()).await;
    }

    async fn uninstall(&self) {
        assert_eq!(self.api.list(LEASES).await.len(), 2 * self.nodes.len());
        self.api.helm("uninstall pdproxy second-pdproxy").await;
        self.load.until_served_by(BTreeSet::new()).await;
        for objects in [PODS, LEASES] {
            until(&format!("{objects} is empty"), async || {
                self.api.list(objects).await.is_empty()
            })
            .await;
        }
    }

    fn start_workers(&self, discovery_port: u16) -> [Sim; 2] {
        [(0, Role::Prefill), (1, Role::Decode)]
            .map(|(index, role)| self.nodes[index].start_worker(role, discovery_port))
    }

    /// Installs or upgrades a release, and returns its notes.
    async fn apply(&self, release: &str, settings: &str) -> String {
        let chart = in_repository("deploy/chart");
        println!("applying {release} with {settings:?}");
        self.api
            .helm(&format!(
                "upgrade --install {release} {chart} --set ebpf=require,{settings}"
            ))
            .await
    }

    /// These include the pods that are terminating.
    async fn pod_names(&self, release: &str) -> BTreeSet<String> {
        let pods = format!("{PODS}?labelSelector=app.kubernetes.io/instance%3D{release}");
        let name = |pod: &Value| pod["metadata"]["name"].as_str().unwrap().to_owned();
        self.api.list(&pods).await.iter().map(name).collect()
    }

    async fn until_pods(&self, release: &str, count: usize) {
        until(&format!("{release} has {count} pods"), async || {
            self.pod_names(release).await.len() == count
        })
        .await;
    }

    /// Waits until the release has one ready pod of its latest revision on each node and no other
    /// pod, and until the Services together serve on exactly these ports.
    async fn until_rolled_out(&self, release: &str, ports: &[u16]) {
        let path = format!("/apis/apps/v1/namespaces/serving/daemonsets/{release}");
        until(&format!("{release} has rolled out"), async || {
            let (set, nodes) = (self.api.get(&path).await, self.nodes.len());
            assert_eq!(*self.runtime.crashes.borrow(), [""; 0]);
            let status = &set["status"];
            status["observedGeneration"] == set["metadata"]["generation"]
                && status["updatedNumberScheduled"] == nodes
                && status["numberAvailable"] == nodes
        })
        .await;
        self.until_pods(release, self.nodes.len()).await;
        let on_each_node = |&port: &u16| {
            self.nodes
                .iter()
                .map(move |node| (node.address, port).into())
        };
        self.load
            .until_served_by(ports.iter().flat_map(on_each_node).collect())
            .await;
    }

    async fn until_crashes(&self, count: usize, cause: &str) {
        let crashes = &self.runtime.crashes;
        eventually(&format!("{count} containers have crashed"), async || {
            crashes.borrow().len() >= count
        })
        .await;
        for log in crashes.borrow().iter() {
            assert!(log.contains(cause), "{log}");
        }
    }
}

/// Like [`eventually`], at a pace that leaves the API server time for its other work.
async fn until(what: &str, mut holds: impl AsyncFnMut() -> bool) {
    eventually(what, async || {
        sleep(Duration::from_millis(100)).await;
        holds().await
    })
    .await;
}
