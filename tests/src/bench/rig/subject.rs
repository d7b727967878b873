//! A proxy under measurement: alone on one core, with fresh workers on the other.

use std::{io::Write, net::SocketAddr, path::PathBuf, process::Command};

use serde_json::json;
use tempfile::NamedTempFile;

use crate::{
    harness::{Client, Layout, Ports, Process, Proxy, cgroup::Cgroup, eventually, worker},
    sim::{Mode, Role, Sim, SimConfig},
};

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    Relay,
    /// The bare relay of two legs.
    Floor,
    Haproxy,
    Pdproxy,
    VllmRouter,
    Smg,
    /// llm-d's, or pdproxy in its place.
    Sidecar,
}

#[derive(Clone)]
pub struct Subject {
    pub name: &'static str,
    pub kind: Kind,
    pub program: PathBuf,
    pub flags: String,
    pub core: usize,
}

pub struct Running {
    pub proxy: Proxy,
    pub workers: Vec<Sim>,
    pub cgroup: Option<Cgroup>,
    _config: Option<NamedTempFile>,
}

const VOCABULARY: &str = "--vocabulary 128000";

fn haproxy_config(clients: SocketAddr, worker: SocketAddr) -> NamedTempFile {
    let mut file = NamedTempFile::new().expect("a temporary file");
    let text = format!(
        "global\n nbthread 1\n maxconn 8192\n\
         defaults\n mode http\n option http-no-delay\n timeout connect 5s\n timeout client 10m\n timeout server 10m\n\
         listen proxy\n bind {clients}\n server worker {worker}\n"
    );
    file.write_all(text.as_bytes()).expect("there is room");
    file
}

/// What the floor must tell the workers, since it does not discover them.
fn floor_flags(prefill: &SimConfig, decode: &SimConfig) -> [String; 4] {
    let (own, peer) = (prefill.zmq_address(), decode.zmq_address());
    let params = json!({
        "do_remote_decode": true, "do_remote_prefill": false, "transfer_id": "tx-{id}",
        "remote_engine_id": null, "remote_block_ids": null, "remote_host": decode.host,
        "remote_handshake_port": decode.handshake_port, "remote_notify_port": decode.notify_port,
    });
    [
        prefill.address().to_string(),
        decode.address().to_string(),
        format!("--id-prefix=___prefill_addr_{own}___decode_addr_{peer}_"),
        format!("--params={params}"),
    ]
}

/// The body of a 200.
async fn ask(address: SocketAddr, line: &str, body: String) -> Option<String> {
    let reply = Client::connect(address)
        .await
        .ok()?
        .send(line, &[], body)
        .await
        .ok()?;
    (reply.status / 100 == 2).then_some(reply.text().await)
}

impl Subject {
    pub fn with(&self, name: &'static str, flags: &str) -> Self {
        Self {
            name,
            flags: flags.to_owned(),
            ..self.clone()
        }
    }

    fn command(&self, cgroup: Option<&Cgroup>) -> Command {
        let mut command = cgroup.map_or_else(
            || Command::new("taskset"),
            |cgroup| cgroup.command("taskset"),
        );
        command
            .args(["--cpu-list", &self.core.to_string()])
            .arg(&self.program);

        command
    }

    /// For pdproxy and vllm-router, which take the same flags.
    pub fn spawn(&self, cgroup: Option<&Cgroup>, ports: Ports, flags: &str) -> Proxy {
        let own = if self.kind == Kind::VllmRouter {
            "--worker-startup-check-interval 1"
        } else {
            ""
        };
        Proxy::spawn(
            self.command(cgroup),
            ports,
            &format!("--log-level error {own} {} {flags}", self.flags),
        )
    }

    /// One prefill and one decode worker, or one plain worker for a subject that makes one leg.
    pub async fn start(&self, mode: Mode, decode_flags: &str) -> Running {
        let (prefill, decode_flags) = (&[VOCABULARY], &*format!("{VOCABULARY} {decode_flags}"));
        self.start_with(match self.kind {
            Kind::Relay | Kind::Haproxy => {
                Layout(vec![worker(Role::Regular, Mode::NixlPull, decode_flags)])
            }
            Kind::Floor if mode == Mode::Read => Layout::new(mode, prefill, &[decode_flags]),
            Kind::Smg if mode == Mode::Sglang => Layout::new(mode, prefill, &[decode_flags]),
            Kind::Floor | Kind::Smg | Kind::Sidecar => {
                Layout::new(Mode::NixlPull, prefill, &[decode_flags])
            }
            Kind::Pdproxy | Kind::VllmRouter => Layout::new(mode, prefill, &[decode_flags]),
        })
        .await
    }

    /// No completion has passed through it yet.
    pub async fn start_with(&self, layout: Layout) -> Running {
        let (cgroup, ports, fleet) = (
            Cgroup::new().ok(),
            Ports::free(),
            layout
                .connector()
                .map(|flags| flags.to_owned() + &layout.urls())
                .unwrap_or_default(),
        );
        let (mut workers, decode) = layout.without_records().start(ports);
        workers.extend(decode);
        let (mut command, first) = (self.command(cgroup.as_ref()), workers[0].config.address());
        let config = (self.kind == Kind::Haproxy).then(|| haproxy_config(ports.clients, first));
        match self.kind {
            Kind::Relay => command.args([ports.clients, first].map(|address| address.to_string())),
            Kind::Floor => command
                .arg(ports.clients.to_string())
                .args(floor_flags(&workers[0].config, &workers[1].config)),
            Kind::Haproxy => command
                .arg("-f")
                .args(config.as_ref().map(NamedTempFile::path)),
            Kind::Smg => command
                .args(
                    "launch --pd-disaggregation --disable-tokenizer-autoload --log-level error"
                        .split(' '),
                )
                .args(self.flags.split(' '))
                .args(&ports.flags()[5..]),
            Kind::Sidecar => command.args(self.flags.split_whitespace()).args([
                format!("--port={}", ports.clients.port()),
                format!("--model-server-port={}", workers[1].config.port),
                "--secure-proxy=false".to_owned(),
                "--zap-log-level=error".to_owned(),
            ]),
            Kind::Pdproxy | Kind::VllmRouter => &mut command,
        };
        let mut proxy = match self.kind {
            Kind::Pdproxy | Kind::VllmRouter => self.spawn(cgroup.as_ref(), ports, &fleet),
            _ => Proxy {
                process: Process::start(command),
                ports,
            },
        };
        let until = async |line, body: &str| {
            eventually("the proxy answers", async || {
                ask(ports.clients, line, body.to_owned()).await.is_some()
            })
            .await;
        };
        match self.kind {
            Kind::Relay | Kind::Haproxy | Kind::Sidecar => until("GET /health", "").await,
            Kind::Floor => {
                let listens = async || Client::connect(ports.clients).await.is_ok();
                eventually("the floor listens", listens).await;
            }
            Kind::Pdproxy if self.flags.contains("--tls-cert-path") => {
                proxy = proxy.started().await;
                proxy
                    .until_metric("pdproxy_worker_healthy", workers.len() as f64)
                    .await;
            }
            Kind::Pdproxy | Kind::VllmRouter => proxy.until_all_healthy().await,
            // Only its API can say that workers use NIXL.
            Kind::Smg => {
                for (sim, role) in workers.iter().zip(["prefill", "decode"]) {
                    let url = format!("http://{}", sim.config.address());
                    let worker = match sim.config.mode {
                        Mode::Sglang => {
                            json!({"url": url, "worker_type": role, "runtime_type": "sglang", "bootstrap_port": sim.config.handshake_port})
                        }
                        _ => {
                            json!({"url": url, "worker_type": role, "runtime_type": "vllm", "kv_connector": "NixlConnector"})
                        }
                    };
                    until("POST /workers", &worker.to_string()).await;
                }
                until("GET /readiness", "").await;
            }
        }
        Running {
            proxy,
            workers,
            cgroup,
            _config: config,
        }
    }
}

impl Running {
    /// Whether the KV of this many requests really went from prefill to decode, if there are both.
    pub fn has_transferred(&self, requests: usize) -> bool {
        let transfers = self
            .workers
            .iter()
            .map(|sim| sim.observed().transfers.get());
        self.workers.len() == 1 || transfers.sum::<u64>() == requests as u64
    }
}
