//! How much later tokens come while the same core takes huge prompts, or is scraped.

use std::{net::SocketAddr, process::Command, thread, time::Duration};

use bytes::Bytes;
use serde_json::json;
use tokio::{sync::oneshot, time::sleep};
use tokio_util::sync::CancellationToken;

use super::{
    canned_workers::CannedWorkers,
    load::{KEY, Load, text_prompt},
    paced::Listener,
    subject::Subject,
    table::Row,
};
use crate::{
    harness::{Client, Layout},
    sim::Mode,
};

const WINDOW: Duration = Duration::from_secs(2);
/// Far more often than Prometheus would, so that scrapes can show in a 99th percentile.
const SCRAPE_EVERY: Duration = Duration::from_millis(100);

/// Runs on a thread that gets the core only when the streams' workers and client do not want it.
/// Threads that it starts are the same.
fn when_idle<T: Send + 'static>(
    work: impl AsyncFnOnce() -> T + Send + 'static,
) -> thread::JoinHandle<T> {
    thread::spawn(|| {
        let thread = rustix::thread::gettid().as_raw_nonzero().to_string();
        assert!(
            Command::new("chrt")
                .args(["--idle", "--pid", "0", &thread])
                .status()
                .is_ok_and(|status| status.success())
        );
        let runtime = tokio::runtime::Builder::new_current_thread()
            .enable_all()
            .build();
        runtime.expect("a runtime").block_on(work())
    })
}

#[derive(Clone)]
struct Disturbance {
    address: SocketAddr,
    line: &'static str,
    body: Bytes,
    pause: Duration,
}

/// Makes the same request again and again until stopped, and returns how many were answered.
fn repeat(what: Disturbance, stop: CancellationToken) -> thread::JoinHandle<usize> {
    when_idle(async move || {
        let mut answered = 0;
        while !stop.is_cancelled() {
            let mut client = Client::connect(what.address)
                .await
                .expect("the proxy accepts");
            let reply = client
                .send(what.line, &[("x-api-key", KEY)], what.body.clone())
                .await
                .expect("the proxy answers");
            assert!(reply.status == 200 && !reply.text().await.is_empty());
            answered += 1;
            sleep(what.pause).await;
        }
        answered
    })
}

pub async fn report(subject: &Subject, rounds: usize) {
    let running = subject.start(Mode::Read, "--pace-us 16000").await;
    let (proxy, ports) = (&running.proxy, running.proxy.ports);
    // Another model's workers bring the fleet to 1,024 slots.
    let wide = &["--model wide --dp 503"];
    let wide = Layout::new(Mode::Read, wide, wide).without_records();
    let _wide = when_idle(async move || wide.start(ports))
        .join()
        .expect("they start");
    // A simulated worker would copy and parse each huge prompt. Its page faults then stall the core
    // that makes and reads the tokens, and that would count as the proxy's delay.
    let stop_big = CancellationToken::new();
    let _stops_big = stop_big.clone().drop_guard();
    let (tell_address, address) = oneshot::channel();
    when_idle(async move || {
        let mut big = CannedWorkers::listen(2, "big", 0).await;
        let _ = tell_address.send(big.addresses[0]);
        big.register(ports.discovery);
        stop_big.cancelled().await;
    });
    let big_worker = address.await.expect("they listen");
    proxy.until_metric("pdproxy_worker_healthy", 6.0).await;
    let huge = Bytes::from(
        json!({"model": "big", "prompt": text_prompt(16 << 20), "max_tokens": 1}).to_string(),
    );

    let prompts_to = |address| Disturbance {
        address,
        line: "POST /v1/completions",
        body: huge.clone(),
        pause: Duration::ZERO,
    };
    let scrapes = Disturbance {
        address: ports.metrics,
        line: "GET /metrics",
        body: Bytes::new(),
        pause: SCRAPE_EVERY,
    };
    let cases = [
        ("Undisturbed", None),
        (
            "While 16 MiB prompts go straight to a worker",
            Some(prompts_to(big_worker)),
        ),
        (
            "While 16 MiB prompts arrive",
            Some(prompts_to(ports.clients)),
        ),
        ("While 1,024 slots are scraped", Some(scrapes)),
    ];
    let mut rows = cases.each_ref().map(|(name, _)| Row::new(name, "ms", 1));
    let (listener, mut answered) = (Listener::default(), [0; 4]);
    let windows = async {
        for index in (0..cases.len()).cycle().take(cases.len() * rounds) {
            let stop = CancellationToken::new();
            let disturbance = cases[index]
                .1
                .clone()
                .map(|what| repeat(what, stop.clone()));
            rows[index].samples[0].push(listener.window(WINDOW).await.p99_delay_ms);
            stop.cancel();
            if let Some(thread) = disturbance {
                answered[index] += tokio::task::spawn_blocking(|| thread.join())
                    .await
                    .expect("it joins")
                    .expect("all were answered");
            }
        }
    };
    listener
        .listen(ports.clients, windows)
        .await
        .expect("no stream breaks");
    println!(
        "| 256 streams, a token each 16 ms | p99 token delay | Prompts or scrapes |\n|---|---|---|"
    );
    rows.iter()
        .zip(answered)
        .for_each(|(row, answered)| println!("{row} {answered} |"));
}

/// The same for agents' turns, one after another, whose workers answer with ids as vLLM does.
pub async fn report_agents(subject: &Subject, rounds: usize) {
    let running = subject.start(Mode::Read, "--pace-us 16000").await;
    let ports = running.proxy.ports;
    let flags = &["--model big --vocabulary 128000"];
    let layout = Layout::new(Mode::Read, flags, flags).without_records();
    let _agents_workers = when_idle(async move || layout.start(ports))
        .join()
        .expect("they start");
    running
        .proxy
        .until_metric("pdproxy_worker_healthy", 4.0)
        .await;
    let body = String::from_utf8_lossy(&Load::agent(1, 1).body)
        .replace(r#""model":"sim""#, r#""model":"big""#);
    let turns = Disturbance {
        address: ports.clients,
        line: "POST /v1/chat/completions",
        body: body.into(),
        pause: Duration::ZERO,
    };

    let mut rows =
        ["Undisturbed", "While agents' turns arrive"].map(|name| Row::new(name, "ms", 1));
    let (listener, mut answered) = (Listener::default(), 0);
    let windows = async {
        for _ in 0..rounds {
            rows[0].samples[0].push(listener.window(WINDOW).await.p99_delay_ms);
            let stop = CancellationToken::new();
            let thread = repeat(turns.clone(), stop.clone());
            rows[1].samples[0].push(listener.window(WINDOW).await.p99_delay_ms);
            stop.cancel();
            let joined = tokio::task::spawn_blocking(|| thread.join()).await;
            answered += joined.expect("it joins").expect("all were answered");
        }
    };
    listener
        .listen(ports.clients, windows)
        .await
        .expect("no stream breaks");
    println!(
        "\n| In {}, with {answered} turns | p99 token delay |\n|---|---|",
        subject.name
    );
    rows.iter().for_each(|row| println!("{row}"));
}
