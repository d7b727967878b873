//! A decode pod: a sidecar, its worker, and the prefill workers that requests name.

use std::{
    net::{Ipv4Addr, SocketAddr},
    ops::{Deref, DerefMut},
    process::Command,
};

use crate::support::*;

pub const PREFILL: &str = "x-prefiller-host-port";
pub const EVERY_MODE: [Mode; 5] = [
    Mode::NixlPull,
    Mode::NixlPush,
    Mode::Mooncake,
    Mode::Read,
    Mode::Write,
];

pub struct Pod(pub Cluster);

impl Deref for Pod {
    type Target = Cluster;

    fn deref(&self) -> &Cluster {
        &self.0
    }
}

impl DerefMut for Pod {
    fn deref_mut(&mut self) -> &mut Cluster {
        &mut self.0
    }
}

pub fn sidecar() -> Command {
    let mut command = Command::new(BINARY);
    command.args(["sidecar", "--ebpf=off"]);
    command
}

pub fn loopback(port: u16) -> SocketAddr {
    (Ipv4Addr::LOCALHOST, port).into()
}

/// Runs a sidecar on loopback and without TLS, unless `flags` say otherwise.
pub async fn start(mut command: Command, port: u16, flags: &str) -> Proxy {
    let ports = Ports {
        clients: loopback(port),
        ..Ports::free()
    };
    let metrics = ports.metrics.port();
    let own = format!(
        "--host=127.0.0.1 --port={port} --metrics-port={metrics} --secure-proxy=false --shards=2 {flags}"
    );
    command.args(own.split_whitespace());
    let process = Process::start(command);
    Proxy { process, ports }.started().await
}

/// What an llm-d manifest would say about these two workers.
pub fn flags_for(prefill: &SimConfig, decode: &SimConfig) -> String {
    let connector = match prefill.mode {
        Mode::Mooncake => format!(
            "--kv-connector=mooncake --mooncake-bootstrap-port={}",
            prefill.handshake_port
        ),
        Mode::Write => format!(
            "--moriio-write-mode --moriio-local-pod-ip={} --moriio-tp-size={} --moriio-dp-size={} \
             --moriio-prefill-handshake-port={} --moriio-prefill-notify-port={} \
             --moriio-decode-handshake-port={} --moriio-decode-notify-port={}",
            decode.host,
            decode.tp,
            decode.dp,
            prefill.handshake_port,
            prefill.notify_port,
            decode.handshake_port,
            decode.notify_port,
        ),
        Mode::Sglang => "--kv-connector=sglang".to_owned(),
        Mode::NixlPull | Mode::NixlPush | Mode::Read => "--kv-connector=nixlv2".to_owned(),
    };
    format!("--model-server-port={} {connector}", decode.port)
}

impl Pod {
    pub async fn new(mode: Mode, prefill: &str, decode: &str, flags: &str) -> Self {
        Self::launch(sidecar(), Layout::new(mode, &[prefill], &[decode]), flags).await
    }

    pub async fn launch(command: Command, layout: Layout, flags: &str) -> Self {
        Self::launch_at(command, layout, free_ports(1), flags).await
    }

    /// The first worker of each role gives the flags.
    pub async fn launch_at(command: Command, layout: Layout, port: u16, flags: &str) -> Self {
        let run = |config| {
            Sim::start(SimConfig {
                plain_ids: true,
                ..config
            })
            .unwrap()
        };
        let sims = layout.0.into_iter().map(run);
        let (prefill, decode): (Vec<_>, Vec<_>) =
            sims.partition(|sim| sim.config.role == Role::Prefill);
        let flags = format!(
            "{} {flags}",
            flags_for(&prefill[0].config, &decode[0].config)
        );
        let proxy = start(command, port, &flags).await;
        proxy
            .until_metric("pdproxy_worker_healthy role=decode", decode.len() as f64)
            .await;
        Self(Cluster {
            proxy,
            prefill,
            decode,
        })
    }

    pub async fn ask_with(&self, prefill: &str, api: Api, body: &Value) -> Reply {
        let line = format!("POST {}", api.path());
        self.proxy
            .send(&line, &[(PREFILL, prefill)], body.to_string())
            .await
    }

    /// Sends a request that names the first prefill worker.
    pub async fn ask(&self, api: Api, body: &Value) -> Reply {
        self.ask_with(&self.prefill[0].config.address().to_string(), api, body)
            .await
    }

    pub async fn complete(&self, stream: bool) -> Reply {
        self.ask(Api::Completions, &hello(stream)).await
    }

    pub async fn assert_serves(&self, api: Api, stream: bool) {
        let body = request_body(api, &format!("prompt {}", fastrand::u32(..)), 5, stream);
        assert_answers(self.ask(api, &body).await, api, &body).await;
    }
}

pub fn hello(stream: bool) -> Value {
    request_body(Api::Completions, "hello", 5, stream)
}

pub async fn assert_answers(reply: Reply, api: Api, body: &Value) {
    if let status @ 201.. = reply.status {
        panic!("{api:?}: {status} {}", reply.text().await);
    }
    let generated = reply.generated().await;
    assert_eq!(
        (generated.text, generated.ending),
        (expected_text(api, body, 5), Ending::Finished),
        "{api:?}"
    );
}
