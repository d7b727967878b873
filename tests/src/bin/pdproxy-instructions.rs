//! Counts a shard's instructions for a request and for a token with callgrind, and fails if the proxy needs
//! more than an earlier binary does.

use std::{
    path::{Path, PathBuf},
    process::ExitCode,
};

use clap::Parser;
use pdproxy_testkit::{
    harness::{Callgrind, Cluster, Layout, request_body},
    sim::{Api, Mode},
};

/// Whether two events arrive in one read is up to the kernel, so counts differ by this much between runs.
const NOISE: f64 = 0.03;
const REQUESTS: u64 = 200;
const TOKENS: u64 = 1000;

#[derive(Parser)]
struct Options {
    #[arg(long)]
    proxy: PathBuf,
    #[arg(long)]
    baseline: PathBuf,
}

/// The instructions of all threads but the control thread, for these streams one after another.
async fn count(proxy: &Path, mode: Mode, streams: &[u64]) -> f64 {
    let (callgrind, valgrind) = Callgrind::of(proxy);
    // The pauses have each part of an answer arrive by itself.
    let layout =
        Layout::new(mode, &["--prefill-ms 4"], &["--queue-ms 4 --step-ms 4"]).without_records();
    let mut cluster = Cluster::launch(valgrind, layout, "").await.ready().await;
    let mut client = cluster.proxy.connect().await;
    for (number, &tokens) in streams.iter().enumerate() {
        let body = request_body(
            Api::Completions,
            &format!("{number:4} {}", "word ".repeat(800)),
            tokens,
            true,
        );
        let reply = client
            .send("POST /v1/completions", &[], body.to_string())
            .await;
        let text = reply.expect("the proxy answers").text().await;
        assert_eq!(text.matches("data: ").count() as u64, tokens + 1);
    }
    drop(client);
    let counts = callgrind.count(&mut cluster.proxy).await;
    counts.shard + counts.helpers
}

/// For a request of two tokens, and for each further token.
async fn measure(proxy: &Path, mode: Mode) -> [f64; 2] {
    let warm_up = [2; 20];
    let base = count(proxy, mode, &warm_up).await;
    let requests = count(
        proxy,
        mode,
        &[&warm_up[..], &[2; REQUESTS as usize]].concat(),
    )
    .await;
    let tokens = count(proxy, mode, &[&warm_up[1..], &[2 + TOKENS]].concat()).await;
    assert!(base < requests.min(tokens));
    [
        (requests - base) / REQUESTS as f64,
        (tokens - base) / TOKENS as f64,
    ]
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> ExitCode {
    let (options, mut code) = (Options::parse(), ExitCode::SUCCESS);
    for mode in [Mode::Write, Mode::NixlPull] {
        let (own, earlier) = (
            measure(&options.proxy, mode).await,
            measure(&options.baseline, mode).await,
        );
        for ((what, own), earlier) in ["request", "token"].into_iter().zip(own).zip(earlier) {
            println!(
                "{mode:?}, a {what}: {own:.0} instructions, {:.3} times the earlier {earlier:.0}",
                own / earlier
            );
            if own > earlier * (1.0 + NOISE) {
                code = ExitCode::FAILURE;
            }
        }
    }
    code
}
