//! Measures what it costs one daemon to admit a large fleet, and to keep it.
//!
//! A simulated worker has a thread of its own, so these workers only register and answer probes.

use std::{
    convert::Infallible,
    net::{Ipv4Addr, SocketAddr},
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    thread,
    time::{Duration, Instant},
};

use bytes::Bytes;
use http_body_util::Full;
use hyper::{Request, Response, server::conn::http1, service::service_fn};
use hyper_util::rt::TokioIo;
use rustix::thread::{CpuSet, sched_setaffinity};
use serde_json::{Value, json};
use tokio::{net::TcpListener, task::JoinSet, time::sleep};

use super::subject::Subject;
use crate::{
    harness::{PATIENCE, Ports, free_ports},
    sim::zmtp::Zmtp,
};

const RANKS: usize = 8;
const HEARTBEAT: Duration = Duration::from_secs(3);
/// Longer than a worker lasts without a heartbeat.
const WATCH_FOR: Duration = Duration::from_secs(12);
/// A real worker's histograms take about this many lines for each rank.
const HISTOGRAM_LINES: usize = 500;

/// Each worker has a different choice of the adapters, so that few are served by the same workers.
fn models(index: u32, adapters: usize) -> Bytes {
    let mut rng = fastrand::Rng::with_seed(index.into());
    let chosen = rng.choose_multiple(0..2 * adapters, adapters).into_iter();
    let cards = chosen.map(
        |number| json!({"id": format!("adapter-{number}"), "root": "/adapters", "parent": "sim"}),
    );
    let cards: Value = [json!({"id": "sim", "root": "/weights"})]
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

async fn answer_probes(listener: TcpListener, models: Bytes, metrics: Bytes) {
    let mut connections = JoinSet::new();
    while let Ok((stream, _)) = listener.accept().await {
        let (models, metrics) = (models.clone(), metrics.clone());
        let service = service_fn(move |request: Request<_>| {
            let body = match request.uri().path() {
                "/version" => Bytes::from_static(br#"{"version": "0.35.0"}"#),
                "/v1/models" => models.clone(),
                "/metrics" => metrics.clone(),
                _ => Bytes::new(),
            };
            async { Ok::<_, Infallible>(Response::new(Full::new(body))) }
        });
        while connections.try_join_next().is_some() {}
        connections.spawn(http1::Builder::new().serve_connection(TokioIo::new(stream), service));
    }
}

/// The workers' first heartbeats are spread over one period.
async fn register(address: SocketAddr, is_prefill: bool, proxy: SocketAddr, delay: Duration) {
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

/// Competes for the core until the flag is set, which leaves the proxy's one busy thread half of it.
fn take_half_of(core: usize) -> Arc<AtomicBool> {
    let is_over = Arc::new(AtomicBool::new(false));
    let seen = is_over.clone();
    thread::spawn(move || {
        let mut cores = CpuSet::new();
        cores.set(core);
        sched_setaffinity(None, &cores).expect("the core is usable");
        while !seen.load(Relaxed) {}
    });
    is_over
}

/// Returns the seconds of CPU until all serve, the percentage of a core after that, the memory in
/// MiB, and how often a worker expired or went down.
async fn measure(subject: &Subject, workers: u32, adapters: usize) -> [f64; 4] {
    let proxy = subject
        .spawn(None, Ports::free(), "--ebpf off --log-level info")
        .started()
        .await;
    let (process, port, metrics) = (&proxy.process, free_ports(1), metrics());
    let mut tasks = JoinSet::new();
    let address = |index| SocketAddr::from((Ipv4Addr::from_bits(0x7f01_0001 + index), port));
    for index in 0..workers {
        let listener = TcpListener::bind(address(index))
            .await
            .expect("the address is free");
        tasks.spawn(answer_probes(
            listener,
            models(index, adapters),
            metrics.clone(),
        ));
    }
    let (is_over, before, began) = (
        take_half_of(subject.core),
        process.cpu_time(),
        Instant::now(),
    );
    for index in 0..workers {
        tasks.spawn(register(
            address(index),
            index % 2 == 0,
            proxy.ports.discovery,
            HEARTBEAT * index / workers,
        ));
    }
    // The log is read rather than the metrics, whose rendering would count as the proxy's work.
    while process.log().matches("(Add ").count() < workers as usize {
        assert!(began.elapsed() < PATIENCE, "the fleet does not settle");
        sleep(Duration::from_millis(50)).await;
    }
    let joined = process.cpu_time();
    sleep(WATCH_FOR).await;
    let kept = process.cpu_time() - joined;
    is_over.store(true, Relaxed);
    let log = process.log();
    [
        (joined - before).as_secs_f64(),
        100.0 * kept.div_duration_f64(WATCH_FOR),
        process.memory("VmRSS") as f64 / f64::from(1 << 20),
        (log.matches("expired").count() + log.matches("is down").count()) as f64,
    ]
}

pub async fn report(subject: &Subject) {
    println!(
        "\n| Workers of {RANKS} ranks | Adapters on each | CPU to join, s | CPU after that, % of a core | Memory, MiB | Workers lost |"
    );
    println!("|---|---|---|---|---|---|");
    for (workers, adapters) in [(100, 0), (1000, 0), (100, 200), (1000, 200)] {
        let [joining, keeping, memory, lost] = measure(subject, workers, adapters).await;
        println!("| {workers} | {adapters} | {joining:.2} | {keeping:.0} | {memory:.0} | {lost} |");
    }
}
