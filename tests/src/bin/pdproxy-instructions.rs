//! Counts a shard's instructions for a request and for a token with callgrind, and fails if the proxy needs
//! more than an earlier binary does.

use std::{
    path::{Path, PathBuf},
    process::{Command, ExitCode},
};

use clap::Parser;
use pdproxy_testkit::{
    harness::{Callgrind, Cluster, Layout, request_body},
    sim::{Api, Mode},
};

/// Whether two events arrive in one read is up to the kernel, so counts differ by up to this much between runs.
const NOISE: f64 = 0.01;
/// What scheduling, which the earlier binary lacks, may add to a request that need not wait.
const SCHEDULING: f64 = 0.05;
const WARM_UP: usize = 20;
const REQUESTS: usize = 200;
const WORDS: usize = 800;
/// 512 KiB, whose ids pass through the proxy.
const LONG_WORDS: usize = (512 << 10) / 5;
/// The most that such a request may take of what it took in the earlier binary, by the flags of both.
const LONG_SHARES: [(&str, f64); 2] = [
    ("", 0.5),
    ("--resume-streams --count-tokens --access-log", 0.2),
];
const TOKENS: u64 = 1000;

#[derive(Parser)]
struct Options {
    #[arg(long)]
    proxy: PathBuf,
    #[arg(long)]
    baseline: PathBuf,
}

/// A warm shard's instructions for streams of these lengths, one after another.
async fn count(proxy: &Path, mode: Mode, flags: &str, words: usize, streams: &[u64]) -> f64 {
    let (callgrind, valgrind) = Callgrind::of(proxy);
    // The pauses have each part of an answer arrive by itself.
    let layout =
        Layout::new(mode, &["--prefill-ms 4"], &["--queue-ms 4 --step-ms 4"]).without_records();
    let mut cluster = Cluster::launch(valgrind, layout, flags).await.ready().await;
    let mut client = cluster.proxy.connect().await;
    for (number, &tokens) in [2; WARM_UP].iter().chain(streams).enumerate() {
        let words = if number < WARM_UP { WORDS } else { words };
        if number == WARM_UP {
            let process = format!("--pid={}", cluster.proxy.process.id());
            let zeroed = Command::new("vgdb").args([&process, "zero"]).output();
            assert!(zeroed.expect("vgdb runs").status.success());
        }
        let body = request_body(
            Api::Completions,
            &format!("{number:4} {}", "word ".repeat(words)),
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
    callgrind.count(&mut cluster.proxy).await.shard
}

/// For a request of two tokens, and for each further token.
async fn measure(proxy: &Path, mode: Mode) -> [f64; 2] {
    let request = count(proxy, mode, "", WORDS, &[2; REQUESTS]).await / REQUESTS as f64;
    let stream = count(proxy, mode, "", WORDS, &[2 + TOKENS]).await;
    assert!(
        0.0 < request && request < stream,
        "callgrind did not count the shard"
    );
    [request, (stream - request) / TOKENS as f64]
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
            let allowed = if what == "request" { SCHEDULING } else { NOISE };
            if own > earlier * (1.0 + allowed) {
                code = ExitCode::FAILURE;
            }
        }
    }
    for (flags, allowed) in LONG_SHARES {
        let long =
            async |proxy| count(proxy, Mode::NixlPull, flags, LONG_WORDS, &[2; 10]).await / 10.0;
        let (own, earlier) = (long(&options.proxy).await, long(&options.baseline).await);
        println!(
            "512 KiB with [{flags}]: {own:.0} instructions, {:.3} times the earlier {earlier:.0}",
            own / earlier
        );
        if own > earlier * allowed {
            code = ExitCode::FAILURE;
        }
    }
    code
}
