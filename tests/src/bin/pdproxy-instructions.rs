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
const PRODUCTION: &str = "--resume-streams --count-tokens --access-log";
/// With these flags on both, the most of the earlier binary's count that a request, a token and a long request may take.
const SHARES: [(Mode, &str, [f64; 3]); 3] = [
    (Mode::Write, "", [1.0 + SCHEDULING, 1.0 + NOISE, 0.55]),
    (Mode::NixlPull, "", [1.0 + SCHEDULING, 1.0 + NOISE, 0.08]),
    (Mode::NixlPull, PRODUCTION, [0.45, 0.56, 0.028]),
];
const LONG_REQUESTS: usize = 10;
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

/// For a request of two tokens, for each further token, and for a long request.
async fn measure(proxy: &Path, mode: Mode, flags: &str) -> [f64; 3] {
    // A pause of the machine has events arrive together, which only ever lowers a count.
    let higher_of_two = async |streams: &[u64]| {
        let first = count(proxy, mode, flags, WORDS, streams).await;
        first.max(count(proxy, mode, flags, WORDS, streams).await)
    };
    let request = higher_of_two(&[2; REQUESTS]).await / REQUESTS as f64;
    let stream = higher_of_two(&[2 + TOKENS]).await;
    let long = count(proxy, mode, flags, LONG_WORDS, &[2; LONG_REQUESTS]).await;
    assert!(
        0.0 < request && request < stream,
        "callgrind did not count the shard"
    );
    [
        request,
        (stream - request) / TOKENS as f64,
        long / LONG_REQUESTS as f64,
    ]
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> ExitCode {
    let (options, mut code) = (Options::parse(), ExitCode::SUCCESS);
    for (mode, flags, shares) in SHARES {
        let own = measure(&options.proxy, mode, flags).await;
        let earlier = measure(&options.baseline, mode, flags).await;
        for (index, what) in ["a request", "a token", "512 KiB"].into_iter().enumerate() {
            let (own, earlier, most) = (own[index], earlier[index], shares[index]);
            let share = own / earlier;
            println!(
                "{mode:?} [{flags}], {what}: {own:.0} instructions, {share:.3} times the earlier {earlier:.0} (at most {most})"
            );
            if share > most {
                code = ExitCode::FAILURE;
            }
        }
    }
    code
}
