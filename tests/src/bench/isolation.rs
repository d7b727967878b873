//! How much later tokens come while the same core takes huge prompts, or is scraped.

use std::{net::SocketAddr, process::Command, thread, time::Duration};

use serde_json::json;
use tokio::time::sleep;
use tokio_util::sync::CancellationToken;

use super::{load::text_prompt, paced::Listener, subject::Subject, table::Row};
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
    work: impl FnOnce() -> T + Send + 'static,
) -> thread::JoinHandle<T> {
    thread::spawn(|| {
        let thread = rustix::thread::gettid().as_raw_nonzero().to_string();
        assert!(
            Command::new("chrt")
                .args(["--idle", "--pid", "0", &thread])
                .status()
                .is_ok_and(|status| status.success())
        );
        work()
    })
}

/// Makes the same request again and again until stopped, and returns how many were answered.
fn repeat(
    address: SocketAddr,
    line: &'static str,
    body: bytes::Bytes,
    pause: Duration,
    stop: CancellationToken,
) -> thread::JoinHandle<usize> {
    when_idle(move || {
        let runtime = tokio::runtime::Builder::new_current_thread()
            .enable_all()
            .build()
            .expect("a runtime");
        runtime.block_on(async {
            let mut answered = 0;
            while !stop.is_cancelled() {
                let mut client = Client::connect(address).await.expect("the proxy accepts");
                let reply = client
                    .send(line, &[], body.clone())
                    .await
                    .expect("the proxy answers");
                assert!(reply.status == 200 && !reply.text().await.is_empty());
                answered += 1;
                sleep(pause).await;
            }
            answered
        })
    })
}

pub async fn report(subject: &Subject, rounds: usize) {
    let running = subject.start(Mode::Read, "--pace-us 16000").await;
    let (proxy, ports) = (&running.proxy, running.proxy.ports);
    // Another model's workers take the huge prompts, and bring the fleet to 1,024 slots.
    let others = Layout::new(
        Mode::Read,
        &["--model big --dp 511"],
        &["--model big --dp 511"],
    )
    .without_records();
    let _others = when_idle(move || others.start(ports))
        .join()
        .expect("they start");
    proxy.until_metric("pdproxy_worker_healthy", 4.0).await;
    let huge = bytes::Bytes::from(
        json!({"model": "big", "prompt": text_prompt(16 << 20), "max_tokens": 1}).to_string(),
    );

    let mut rows = [
        "Undisturbed",
        "While 16 MiB prompts arrive",
        "While 1,024 slots are scraped",
    ]
    .map(|name| Row::new(name, "ms", 1));
    let (listener, mut answered) = (Listener::default(), [0; 3]);
    let windows = async {
        for index in (0..3).cycle().take(3 * rounds) {
            let stop = CancellationToken::new();
            let disturbance = match index {
                0 => None,
                1 => Some(repeat(
                    ports.clients,
                    "POST /v1/completions",
                    huge.clone(),
                    Duration::ZERO,
                    stop.clone(),
                )),
                _ => Some(repeat(
                    ports.metrics,
                    "GET /metrics",
                    Default::default(),
                    SCRAPE_EVERY,
                    stop.clone(),
                )),
            };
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
