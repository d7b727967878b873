//! A running proxy.

use std::{
    net::{Ipv4Addr, SocketAddr},
    process::Command,
};

use bytes::Bytes;
use serde_json::Value;

use super::{Client, Process, Reply, eventually, free_ports};

#[derive(Clone, Copy)]
pub struct Ports {
    pub clients: SocketAddr,
    pub discovery: SocketAddr,
    pub metrics: SocketAddr,
}

impl Ports {
    pub fn free() -> Self {
        let first = free_ports(3);
        let [clients, discovery, metrics] =
            [0, 1, 2].map(|offset| (Ipv4Addr::LOCALHOST, first + offset).into());
        Self {
            clients,
            discovery,
            metrics,
        }
    }

    /// The flags for a MoRI-IO fleet on these ports, which vllm-router takes too.
    pub fn flags(&self) -> Vec<String> {
        let Self {
            clients,
            discovery,
            metrics,
        } = self;
        let flags = format!(
            "--vllm-pd-disaggregation --kv-connector moriio --vllm-discovery-address {discovery} \
             --host {} --port {} --prometheus-host {} --prometheus-port {}",
            clients.ip(),
            clients.port(),
            metrics.ip(),
            metrics.port(),
        );
        flags.split(' ').map(str::to_owned).collect()
    }
}

pub struct Proxy {
    pub process: Process,
    pub ports: Ports,
}

impl Proxy {
    /// `command` runs the binary. `flags` come last, so they win, and unless they name a connector
    /// or plain workers, the fleet is a MoRI-IO one.
    pub fn spawn(mut command: Command, ports: Ports, flags: &str) -> Self {
        let has_own_fleet = flags.contains("--kv-connector") || flags.contains("--worker-urls");
        let defaults = ports
            .flags()
            .into_iter()
            .skip_while(|flag| has_own_fleet && flag != "--host");
        command.args(defaults).args(flags.split_whitespace());
        Self {
            process: Process::start(command),
            ports,
        }
    }

    /// Waits until it answers scrapes, by when its other ports are open too.
    pub async fn started(mut self) -> Self {
        eventually("the proxy has started", async || {
            assert!(self.process.is_running(), "the proxy exited");
            self.scrape().await.is_ok()
        })
        .await;
        self
    }

    pub async fn connect(&self) -> Client {
        Client::connect(self.ports.clients)
            .await
            .expect("the proxy accepts")
    }

    /// One request on a connection of its own.
    pub async fn send(
        &self,
        line: &str,
        headers: &[(&str, &str)],
        body: impl Into<Bytes>,
    ) -> Reply {
        self.connect()
            .await
            .send(line, headers, body)
            .await
            .expect("the proxy answers")
    }

    pub async fn get(&self, path: &str) -> Reply {
        self.send(&format!("GET {path}"), &[], "").await
    }

    pub async fn post(&self, path: &str, body: &Value) -> Reply {
        self.send(&format!("POST {path}"), &[], body.to_string())
            .await
    }

    pub async fn until_status(&self, path: &str, status: u16) {
        eventually(&format!("{path} answers {status}"), async || {
            self.get(path).await.status == status
        })
        .await;
    }

    /// By `/health`, which vllm-router has too. It need not be listening yet.
    pub async fn until_all_healthy(&self) {
        let health = async || {
            let mut client = Client::connect(self.ports.clients).await.ok()?;
            let reply = client.send("GET /health", &[], "").await.ok()?;
            let (status, text) = (reply.status, reply.text().await);
            let discovers = Client::connect(self.ports.discovery).await.is_ok();
            Some(status == 200 && (discovers || text.starts_with("All")))
        };
        eventually("the proxy is ready", async || health().await == Some(true)).await;
    }

    async fn scrape(&self) -> std::io::Result<String> {
        let mut client = Client::connect(self.ports.metrics).await?;
        client.send("GET /metrics", &[], "").await?.try_text().await
    }

    pub async fn metrics(&self) -> Metrics {
        Metrics(self.scrape().await.expect("the proxy answers scrapes"))
    }

    /// See [`Metrics::sum`].
    pub async fn metric(&self, selector: &str) -> f64 {
        self.metrics().await.sum(selector)
    }

    /// Waits until the series exists and has this value.
    pub async fn until_metric(&self, selector: &str, value: f64) {
        eventually(&format!("{selector} is {value}"), async || {
            self.metrics().await.find(selector) == Some(value)
        })
        .await;
    }
}

pub struct Metrics(pub String);

impl Metrics {
    /// The samples that match a selector such as `pdproxy_requests_total outcome=ok route=/health`.
    /// Panics on a name that the proxy never exports, so that a check for absence can fail.
    pub fn values(&self, selector: &str) -> Vec<f64> {
        let mut words = selector.split(' ');
        let name = words.next().unwrap_or_default();
        assert!(is_declared(name), "the proxy has no series called {name}");
        let labels: Vec<_> = words
            .map(|pair| pair.replacen('=', "=\"", 1) + "\"")
            .collect();
        let samples = self
            .0
            .lines()
            .filter_map(|line| line.strip_prefix(name)?.rsplit_once(' '));
        let matches = |rest: &str| {
            (rest.is_empty() || rest.starts_with('{'))
                && labels.iter().all(|label| rest.contains(label))
        };
        samples
            .filter(|(rest, _)| matches(rest))
            .map(|(_, value)| value.parse().expect("a number"))
            .collect()
    }

    /// The sum of the matching samples, or `None` if there are none.
    pub fn find(&self, selector: &str) -> Option<f64> {
        self.values(selector).into_iter().reduce(|a, b| a + b)
    }

    /// Panics if nothing matches. An absent series is not 0, or a misspelt name would pass.
    #[track_caller]
    pub fn sum(&self, selector: &str) -> f64 {
        match self.find(selector) {
            Some(sum) => sum,
            None => panic!("no series matches {selector}"),
        }
    }
}

fn is_declared(name: &str) -> bool {
    const DECLARATIONS: &str = include_str!("../../../proxy/src/observe/series.rs");
    ["", "_bucket", "_count", "_sum"]
        .iter()
        .filter_map(|suffix| name.strip_suffix(suffix))
        .any(|base| DECLARATIONS.contains(&format!("= \"{base}\",")))
}
