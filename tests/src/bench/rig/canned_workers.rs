//! Workers that only register, and give every request a fixed answer. They stand in where simulated
//! workers would cost too much, as each of those has a thread and parses its prompts.

use std::{
    net::{Ipv4Addr, SocketAddr},
    time::Duration,
};

use bytes::Bytes;
use http_body_util::{BodyExt, Full};
use hyper::{
    Request, Response, body::Incoming, header::CONTENT_TYPE, server::conn::http1,
    service::service_fn,
};
use hyper_util::rt::TokioIo;
use serde_json::{Value, json};
use tokio::{net::TcpListener, task::JoinSet, time::sleep};

use crate::{harness::free_ports, sim::zmtp::Zmtp};

pub(crate) const RANKS: usize = 8;
const HEARTBEAT: Duration = Duration::from_secs(3);
/// A real worker's histograms take about this many lines for each rank.
const HISTOGRAM_LINES: usize = 500;
const JSON: &str = "application/json";
const PREFILLED: &[u8] = br#"{"kv_transfer_params":{"do_remote_prefill":true}}"#;
const ONE_TOKEN: &[u8] = b"data: {\"choices\":[{\"text\":\"a\"}]}\n\ndata: [DONE]\n\n";

/// Every other worker is a prefill worker. They stop when this is dropped.
pub(crate) struct CannedWorkers {
    pub addresses: Vec<SocketAddr>,
    tasks: JoinSet<()>,
}

impl CannedWorkers {
    pub async fn listen(count: u32, model: &str, adapters: usize) -> Self {
        let (port, metrics) = (free_ports(1), metrics());
        let (mut addresses, mut tasks) = (Vec::new(), JoinSet::new());
        for index in 0..count {
            let address = SocketAddr::from((Ipv4Addr::from_bits(0x7f01_0001 + index), port));
            let listener = TcpListener::bind(address)
                .await
                .expect("the address is free");
            tasks.spawn(serve(
                listener,
                index % 2 == 0,
                models(index, model, adapters),
                metrics.clone(),
            ));
            addresses.push(address);
        }
        Self { addresses, tasks }
    }

    /// The workers' first heartbeats are spread over one period.
    pub fn register(&mut self, proxy: SocketAddr) {
        for (&address, index) in self.addresses.iter().zip(0..) {
            let delay = HEARTBEAT * index / self.addresses.len() as u32;
            self.tasks
                .spawn(send_heartbeats(address, index % 2 == 0, proxy, delay));
        }
    }
}

/// Each worker has a different choice of the adapters, so that few are served by the same workers.
fn models(index: u32, model: &str, adapters: usize) -> Bytes {
    let mut rng = fastrand::Rng::with_seed(index.into());
    let chosen = rng.choose_multiple(0..2 * adapters, adapters).into_iter();
    let cards = chosen.map(
        |number| json!({"id": format!("adapter-{number}"), "root": "/adapters", "parent": model}),
    );
    let cards: Value = [json!({"id": model, "root": "/weights"})]
        .into_iter()
        .chain(cards)
        .collect();
    json!({"data": cards}).to_string().into()
}

fn metrics() -> Bytes {
    let mut text = String::new();
    for rank in 0..RANKS {
        let labels =
            format!(r#"engine="{rank}",model_name="an-organization/a-model-of-some-size""#);
        text += &format!(
            "vllm:num_requests_running{{{labels}}} 0.0\nvllm:kv_cache_usage_perc{{{labels}}} 0.0\n"
        );
        for bucket in 0..HISTOGRAM_LINES {
            text += &format!(
                "vllm:request_prefill_time_seconds_bucket{{{labels},le=\"{bucket}.0\"}} 0.0\n"
            );
        }
    }
    text.into()
}

async fn serve(listener: TcpListener, is_prefill: bool, models: Bytes, metrics: Bytes) {
    let mut connections = JoinSet::new();
    while let Ok((stream, _)) = listener.accept().await {
        let (models, metrics) = (models.clone(), metrics.clone());
        let service = service_fn(move |mut request: Request<Incoming>| {
            let (kind, body) = match request.uri().path() {
                "/v1/completions" if is_prefill => (JSON, Bytes::from_static(PREFILLED)),
                "/v1/completions" => ("text/event-stream", Bytes::from_static(ONE_TOKEN)),
                "/version" => (JSON, Bytes::from_static(br#"{"version": "0.35.0"}"#)),
                "/v1/models" => (JSON, models.clone()),
                "/metrics" => ("text/plain", metrics.clone()),
                _ => (JSON, Bytes::new()),
            };
            async move {
                while let Some(Ok(_)) = request.frame().await {}
                Response::builder()
                    .header(CONTENT_TYPE, kind)
                    .body(Full::new(body))
            }
        });
        while connections.try_join_next().is_some() {}
        connections.spawn(http1::Builder::new().serve_connection(TokioIo::new(stream), service));
    }
}

async fn send_heartbeats(
    address: SocketAddr,
    is_prefill: bool,
    proxy: SocketAddr,
    delay: Duration,
) {
    let payload = json!({
        "type": if is_prefill { "P" } else { "D" }, "http_address": address, "dp_size": RANKS, "tp_size": 1,
        "zmq_address": format!("host:{},handshake:6301,notify:61005", address.ip()), "transfer_mode": "WRITE",
    });
    let payload = rmp_serde::to_vec(&payload).expect("JSON fits msgpack");
    sleep(delay).await;
    let mut socket = Zmtp::dealer(proxy).await.expect("the proxy accepts");
    while socket.send(&payload).await.is_ok() {
        sleep(HEARTBEAT).await;
    }
}
