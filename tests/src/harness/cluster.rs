//! A proxy with its simulated workers.

use std::process::Command;

use clap::Parser;

use super::{
    Ending, Ports, Proxy, Reply, comes_true, expected_text, free_ports, raise_file_limit,
    request_body,
};
use crate::sim::{Api, Mode, Role, Sim, SimConfig};

/// A worker on free ports that records its legs. `flags` are those of `pdproxy-sim`.
pub fn worker(role: Role, mode: Mode, flags: &str) -> SimConfig {
    let mut config = SimConfig::parse_from(
        ["pdproxy-sim", "--role=prefill"]
            .into_iter()
            .chain(flags.split_whitespace()),
    );
    let gpus = config.dp * config.tp;
    let first = free_ports(1 + 2 * gpus);
    (config.port, config.handshake_port, config.notify_port) = (first, first + 1, first + 1 + gpus);
    for port in [&mut config.kv_events_port, &mut config.kv_replay_port] {
        if config.kv_events && *port != 0 {
            *port = free_ports(config.dp);
        }
    }
    SimConfig {
        role,
        mode,
        record: true,
        ..config
    }
}

/// The workers to start.
pub struct Layout(pub Vec<SimConfig>);

impl Layout {
    /// One worker for each entry, which holds its flags.
    pub fn new(mode: Mode, prefill: &[&str], decode: &[&str]) -> Self {
        let prefill = prefill
            .iter()
            .map(|flags| worker(Role::Prefill, mode, flags));
        let decode = decode.iter().map(|flags| worker(Role::Decode, mode, flags));
        Self(prefill.chain(decode).collect())
    }

    pub fn without_records(mut self) -> Self {
        self.0.iter_mut().for_each(|config| config.record = false);
        self
    }

    /// The flags that choose the connector. `None` for workers that register themselves.
    pub fn connector(&self) -> Option<&'static str> {
        match self.0.first()? {
            first if first.role == Role::Regular => Some(""),
            first if first.is_sglang() => Some("--pd-disaggregation --kv-connector sglang"),
            first if first.mode == Mode::Mooncake => {
                Some("--vllm-pd-disaggregation --kv-connector mooncake")
            }
            first => {
                (!first.mode.is_moriio()).then_some("--vllm-pd-disaggregation --kv-connector nixl")
            }
        }
    }

    /// Names the workers that do not register themselves. Those of one role must have one DP size.
    pub fn flags(&self) -> String {
        let Some(connector) = self.connector() else {
            return String::new();
        };
        // SGLang says its own.
        let sizes = self
            .0
            .iter()
            .filter(|config| !config.is_sglang())
            .map(|config| match config.role {
                Role::Prefill => format!(" --prefill-dp-size {}", config.dp),
                Role::Decode => format!(" --decode-dp-size {}", config.dp),
                Role::Regular => format!(" --intra-node-data-parallel-size {}", config.dp),
            });
        connector.to_owned() + &self.urls() + &sizes.collect::<String>()
    }

    /// The flags that name each worker, which vllm-router takes too.
    pub fn urls(&self) -> String {
        let name = |config: &SimConfig| match (config.role, config.address()) {
            (Role::Prefill, address) if config.is_sglang() => {
                format!(" --prefill http://{address}")
            }
            (Role::Prefill, address) => {
                format!(" --prefill http://{address} {}", config.handshake_port)
            }
            (Role::Decode, address) => format!(" --decode http://{address}"),
            (Role::Regular, address) => format!(" --worker-urls http://{address}"),
        };
        self.0.iter().map(name).collect()
    }

    /// Starts the workers, to register with a proxy on these ports.
    pub fn start(self, ports: Ports) -> (Vec<Sim>, Vec<Sim>) {
        raise_file_limit();
        let start = |config| {
            Sim::start(SimConfig {
                register: Some(ports.discovery),
                ..config
            })
            .expect("its ports are free")
        };
        self.0
            .into_iter()
            .map(start)
            .partition(|sim| sim.config.role == Role::Prefill)
    }
}

/// Dropping it fails the test if any worker has seen a violation, or the proxy has panicked.
pub struct Cluster {
    pub proxy: Proxy,
    pub prefill: Vec<Sim>,
    pub decode: Vec<Sim>,
}

impl Cluster {
    /// Does not wait for the workers to be admitted.
    pub async fn launch(command: Command, layout: Layout, flags: &str) -> Self {
        let proxy = Proxy::spawn(
            command,
            Ports::free(),
            &format!("{} {flags}", layout.flags()),
        )
        .started()
        .await;
        let (prefill, decode) = layout.start(proxy.ports);
        Self {
            proxy,
            prefill,
            decode,
        }
    }

    pub async fn ready(self) -> Self {
        self.until_all_serve().await;
        self
    }

    pub async fn until_all_serve(&self) {
        self.proxy
            .until_metric("pdproxy_worker_healthy", self.workers().count() as f64)
            .await;
    }

    pub fn workers(&self) -> impl Iterator<Item = &Sim> {
        self.prefill.iter().chain(&self.decode)
    }

    /// Asks for a completion of five tokens.
    pub async fn complete(&self, stream: bool) -> Reply {
        self.proxy
            .post(
                "/v1/completions",
                &request_body(Api::Completions, "hello", 5, stream),
            )
            .await
    }

    /// Asserts that a request gets the text that one worker alone would give.
    pub async fn assert_serves(&self, api: Api, stream: bool) {
        let body = request_body(api, &format!("prompt {}", fastrand::u32(..)), 5, stream);
        let generated = self.proxy.post(api.path(), &body).await.generated().await;
        assert_eq!(
            (generated.text, generated.ending),
            (expected_text(api, &body, 5), Ending::Finished),
            "{api:?}"
        );
    }

    /// Waits until the proxy has nothing left to do and no worker holds a block.
    pub async fn until_settled(&self) {
        for gauge in [
            "pdproxy_inflight_requests",
            "pdproxy_cleanups_pending",
            "pdproxy_buffered_bytes",
        ] {
            self.proxy.until_metric(gauge, 0.0).await;
        }
        for sim in self.workers() {
            let held =
                || [&sim.observed().blocks_used, &sim.observed().running].map(|count| count.get());
            if !comes_true(async || held() == [0, 0]).await {
                let ([blocks, requests], metrics) = (held(), self.proxy.metrics().await.0);
                let is_cleanup = |line: &&str| line.starts_with("pdproxy_cleanups_total");
                let cleanups: Vec<_> = metrics.lines().filter(is_cleanup).collect();
                panic!(
                    "{:?} worker {} still holds {blocks} blocks and {requests} requests after these clean-ups:\n{}",
                    sim.config.role,
                    sim.config.port,
                    cleanups.join("\n"),
                );
            }
        }
    }
}

impl Drop for Cluster {
    fn drop(&mut self) {
        let violations: Vec<_> = self
            .workers()
            .flat_map(|sim| sim.observed().take_violations())
            .collect();
        if std::thread::panicking() {
            return eprintln!("violations: {violations:#?}");
        }
        assert!(violations.is_empty(), "violations: {violations:#?}");
        assert!(
            !self.proxy.process.log().contains("panicked"),
            "the proxy panicked"
        );
    }
}
