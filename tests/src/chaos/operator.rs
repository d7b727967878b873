//! Does to the fleet what happens to a real one: workers die, weights are rolled out, and the
//! proxy is upgraded.

use std::{process::Command, time::Duration};

use fastrand::Rng;
use rustix::process::Signal;
use serde_json::json;
use tokio::time::sleep;

use super::clients::Progress;
use crate::{
    harness::{Cluster, Proxy, eventually, worker},
    sim::{Fault, Mode, Role, Sim, SimConfig},
};

/// One worker is killed each time this many requests have ended.
const REQUESTS_PER_KILL: u64 = 1000;
const STALL: Duration = Duration::from_secs(5);

pub(super) struct Operator<'a> {
    pub cluster: &'a mut Cluster,
    pub progress: &'a Progress,
    pub rng: Rng,
    pub proxy: &'a dyn Fn() -> Command,
    pub flags: String,
}

impl Operator<'_> {
    pub async fn kill_workers(&mut self) {
        while !self.progress.is_over() {
            self.kill_one_later().await;
        }
    }

    /// Rolls out one version after another, each with kills, odd workers, stalls, a careless restart and
    /// a takeover. The run does not end before the first has been rolled out.
    pub async fn run_day_two(&mut self) {
        let mut replaced = Vec::new();
        for version in 1.. {
            // Prefill and decode take turns, so that both versions have a pair for most of the time.
            for index in [0, 3, 1, 4, 2, 5] {
                if self.progress.is_over() {
                    break;
                }
                self.replace_weights(index, version).await;
                match index {
                    3 => replaced.push(self.take_over().await),
                    1 => self.restart_at_old_port().await,
                    4 => self.stall().await,
                    2 => self.add_odd_workers().await,
                    _ => self.kill_one_later().await,
                }
            }
            for mut old in replaced.drain(..) {
                assert!(
                    old.process.exit().await.success(),
                    "a replaced process failed"
                );
                assert!(!old.process.log().contains("panicked"));
            }
            if self.progress.is_over() {
                return;
            }
            self.progress.count("(versions rolled out)");
            self.progress.must_go_on.set(false);
        }
    }

    fn worker(&mut self, index: usize) -> &mut Sim {
        let mut workers = self
            .cluster
            .prefill
            .iter_mut()
            .chain(&mut self.cluster.decode);
        workers.nth(index).expect("there are six workers")
    }

    async fn kill_one_later(&mut self) {
        let ended = || self.progress.tally.borrow().values().sum::<u64>();
        let due = ended() + REQUESTS_PER_KILL;
        while ended() < due {
            if self.progress.is_over() {
                return;
            }
            sleep(Duration::from_millis(20)).await;
        }
        let (victim, outage) = (self.rng.usize(..6), self.rng.u64(..1500));
        self.worker(victim).kill();
        sleep(Duration::from_millis(outage)).await;
        self.worker(victim)
            .restart_at_new_port()
            .expect("its ports are still free");
    }

    /// Stops the proxy for longer than prefill's hold. In READ, an API server of each role follows.
    async fn stall(&mut self) {
        self.cluster.proxy.process.pause().await;
        sleep(STALL).await;
        self.cluster.proxy.process.signal(Signal::CONT);
        if self.worker(0).config.mode == Mode::Read {
            for victim in [self.rng.usize(..3), self.rng.usize(3..6)] {
                self.worker(victim).fail(Fault::Stalled).await;
                sleep(STALL).await;
                self.worker(victim).end(Fault::Stalled);
            }
        }
        self.progress.count("(stalls)");
    }

    /// Each is like a prefill worker of the fleet but for one thing. They stay until a worker has been
    /// killed and is back.
    async fn add_odd_workers(&mut self) {
        let (usual, mut odd) = (self.worker(0).config.clone(), Vec::new());
        let (proxy, weights) = (&self.cluster.proxy, format!("--weights {}", usual.weights));
        let mut kinds = vec![
            format!("{weights} --block-size 32"),
            format!("{weights} --dtype float16"),
            format!("{weights} --kv-cache-dtype fp8"),
        ];
        // Only a fingerprint shows other weights, and SGLang's decode gives none.
        if usual.mode != Mode::Sglang {
            kinds.push(format!("--weights {}", u32::MAX));
        }
        for kind in kinds {
            let flags = format!(
                "{kind} --root {} --dp {} --defer-timeout-ms 4000",
                usual.root, usual.dp
            );
            let config = SimConfig {
                register: usual.register,
                ..worker(Role::Prefill, usual.mode, &flags)
            };
            let (url, port) = (config.address(), config.handshake_port);
            odd.push(Sim::start(config).expect("its ports are free"));
            if !usual.mode.is_moriio() {
                let entry = json!({"url": url, "worker_type": "prefill", "bootstrap_port": port});
                assert_eq!(proxy.post("/workers", &entry).await.status, 200);
            }
            eventually("the odd worker is found to have no partner", async || {
                proxy.get(&format!("/workers/{url}")).await.json().await["cannot_pair"].is_string()
            })
            .await;
        }
        self.kill_one_later().await;
        let paths: Vec<_> = odd
            .iter()
            .map(|sim| format!("/workers/{}", sim.config.address()))
            .collect();
        for sim in odd {
            assert_eq!(sim.observed().take_violations(), [""; 0]);
        }
        // A registered worker cannot be removed, and expires instead.
        let proxy = &self.cluster.proxy;
        for path in paths {
            proxy
                .send(&format!("DELETE {path}"), &[], "")
                .await
                .text()
                .await;
            eventually("the odd worker has left", async || {
                proxy.get(&path).await.status == 404
            })
            .await;
            self.progress.count("(odd workers)");
        }
    }

    /// Leaves a MoRI-IO worker's peers with stale keys for a while, and then applies the cure.
    async fn restart_at_old_port(&mut self) {
        let victim = self.rng.usize(..6);
        self.worker(victim)
            .restart()
            .expect("its ports are still free");
        sleep(Duration::from_secs(2)).await;
        self.worker(victim)
            .restart_at_new_port()
            .expect("its ports are still free");
        self.progress.count("(restarts at an old port)");
    }

    /// The worker stays drained until the proxy lists it in its new group. A simulated worker
    /// restarts too quickly for the probes, where a real one is down for a minute.
    async fn replace_weights(&mut self, index: usize, version: u64) {
        let path = format!("/workers/{}", self.worker(index).config.address());
        let (proxy, drain) = (
            &self.cluster.proxy,
            format!("POST {path}/drain?until=undrain"),
        );
        eventually("the worker may be stopped", async || {
            proxy.send(&drain, &[], "").await.json().await["may_stop"] == true
        })
        .await;
        let (sim, root) = (self.worker(index), format!("/weights/{version}"));
        assert_eq!(
            sim.observed().running.get(),
            0,
            "a drained worker still has a request"
        );
        (sim.config.weights, sim.config.root) = (version, root.clone());
        sim.restart_at_new_port().expect("its ports are still free");
        let group = match sim.config.mode {
            Mode::Sglang => format!("sglang:{root}"),
            _ => root,
        };
        let proxy = &self.cluster.proxy;
        eventually("the worker is in its new group", async || {
            proxy.get(&path).await.json().await["group"] == group
        })
        .await;
        assert_eq!(
            proxy
                .send(&format!("POST {path}/undrain"), &[], "")
                .await
                .status,
            200
        );
    }

    /// Returns the process that was replaced.
    async fn take_over(&mut self) -> Proxy {
        self.progress.is_taking_over.set(true);
        let flags = format!("{} --takeover --log-level info", self.flags);
        let new = Proxy::spawn((self.proxy)(), self.cluster.proxy.ports, &flags);
        let old = std::mem::replace(&mut self.cluster.proxy, new);
        self.cluster.proxy.process.logs("serves on").await;
        // The old process listens for a moment longer.
        sleep(Duration::from_secs(1)).await;
        self.progress.is_taking_over.set(false);
        self.progress.count("(takeovers)");
        old
    }
}
