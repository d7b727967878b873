//! Seeded chaos: random faults, kills and client aborts, with every answer checked.
//!
//! The seed fixes each client's requests and each worker's faults. How they interleave is up to
//! the scheduler.

mod audit;
mod clients;
pub mod features;
mod operator;

use std::{collections::BTreeMap, process::Command};

use fastrand::Rng;
use futures_util::future::join_all;

use self::{
    clients::{Progress, client},
    operator::Operator,
};
use crate::{
    harness::{Cluster, Layout, Ports, Proxy, eventually},
    sim::{Api, Mode, Sim},
};

/// Enough to keep the proxy busy. On a machine that is short of CPU, many then miss their deadlines.
pub const MANY_CLIENTS: u64 = 96;

const PROXY_FLAGS: &str = "--shards 2 --log-level error --kv-hold-secs 4 --request-timeout-secs 2 \
                           --first-token-timeout-secs 2 --stream-idle-timeout-secs 1 --allow-unequal-tp";

const WORKER_FLAGS: &str = "--defer-timeout-ms 4000 --intake-ms 1 --prefill-ms 2 --queue-ms 1 --step-ms 2 --blocks 4096 --mla --may-read-late \
    --fault reset=0.005 --fault reset-and-run=0.005 --fault 4xx=0.005 --fault 5xx=0.005 --fault busy=0.005 \
    --fault stall-before-headers=0.002 --fault stall-after-headers=0.002 --fault stall-mid-stream=0.002 \
    --fault cut-mid-event=0.005 --fault end-early=0.005 --fault error-before-output=0.005 \
    --fault error-mid-stream=0.005 --fault no-params=0.005 --fault restart=0.0001";

#[derive(Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
pub enum Scenario {
    /// Faults, aborts and killed workers
    Kills,
    /// The same, with roll-outs of new weights, restarts at an old port, odd workers, pauses and takeovers
    DayTwo,
}

/// How many requests ended in each way. What the operator did is in parentheses.
pub type Tally = BTreeMap<String, u64>;

/// Panics at the first wrong answer or hang, or if anything is left behind.
pub async fn run(
    proxy: impl Fn() -> Command,
    scenario: Scenario,
    mode: Mode,
    clients: u64,
    requests: u64,
    seed: u64,
) -> Tally {
    let mut rng = Rng::with_seed(seed);
    let mut flags = |sizes| format!("{WORKER_FLAGS} {sizes} --seed {}", rng.u64(..));
    // Only workers that say their own can differ in DP size within a role.
    let sizes = match mode.is_moriio() || mode == Mode::Sglang {
        true => [["", "--dp 2", "--tp 2"], ["", "--dp 3", "--tp 2"]],
        false => [
            ["--dp 2", "--dp 2", "--dp 2 --tp 2"],
            ["--dp 3", "--dp 3", "--dp 3 --tp 2"],
        ],
    };
    let [prefill, decode] = sizes.map(|sizes| sizes.map(&mut flags));
    let layout = Layout::new(
        mode,
        &prefill.each_ref().map(String::as_str),
        &decode.each_ref().map(String::as_str),
    );
    let flags = format!("{} {PROXY_FLAGS}", layout.flags());
    let process = Proxy::spawn(proxy(), Ports::free(), &flags).started().await;
    process.until_status("/liveness", 200).await;
    let own_descriptors = process.process.descriptors();
    let (prefill, decode) = layout.without_records().start(process.ports);
    let cluster = Cluster {
        proxy: process,
        prefill,
        decode,
    };
    let mut cluster = cluster.ready().await;

    let progress = Progress {
        left: requests.into(),
        tally: Tally::new().into(),
        must_go_on: (scenario == Scenario::DayTwo).into(),
        is_taking_over: false.into(),
    };
    let address = cluster.proxy.ports.clients;
    let clients: Vec<_> = (0..clients)
        .map(|_| client(address, mode, rng.fork(), &progress))
        .collect();
    let mut operator = Operator {
        cluster: &mut cluster,
        progress: &progress,
        rng,
        proxy: &proxy,
        flags,
    };
    match scenario {
        Scenario::Kills => drop(tokio::join!(join_all(clients), operator.kill_workers())),
        Scenario::DayTwo => drop(tokio::join!(join_all(clients), operator.run_day_two())),
    }

    cluster.workers().for_each(Sim::heal);
    // A worker is blamed if a kill happens to follow its first transfer.
    eventually("every worker serves", async || {
        for sim in cluster.workers() {
            let line = format!("POST /workers/{}/undrain", sim.config.address());
            cluster.proxy.send(&line, &[], "").await.text().await;
        }
        let healthy = cluster.proxy.metric("pdproxy_worker_healthy").await;
        healthy == cluster.workers().count() as f64
    })
    .await;
    cluster.until_settled().await;
    count_unresumed(&cluster, &progress).await;
    for api in Api::of(mode) {
        cluster.assert_serves(api, true).await;
    }
    assert_no_descriptor_is_lost(&mut cluster, own_descriptors).await;
    progress.tally.take()
}

/// Only the last process is asked, so a takeover loses these counts.
async fn count_unresumed(cluster: &Cluster, progress: &Progress) {
    let metrics = cluster.proxy.metrics().await;
    let results = metrics.0.lines().filter_map(|line| {
        let sample = line.strip_prefix("pdproxy_stream_resumes_total{result=\"")?;
        let (result, count) = sample.split_once("\"} ")?;
        Some((format!("(resumes: {result})"), count.parse().ok()?))
    });
    let mut tally = progress.tally.borrow_mut();
    tally.extend(results.filter(|&(_, count): &(_, u64)| count > 0));
}

/// `own` is the count before any worker had started.
async fn assert_no_descriptor_is_lost(cluster: &mut Cluster, own: usize) {
    // A worker's health probe and the scrape of its metrics share one connection, unless their timers
    // have fallen into step. A registration takes three descriptors, of which two lead to its ZMQ socket.
    let for_each = 2 + 3 * usize::from(cluster.decode[0].config.mode.is_moriio());
    let (process, for_workers) = (&cluster.proxy.process, for_each * cluster.workers().count());
    eventually("only the probes have connections", async || {
        process.descriptors() <= own + for_workers
    })
    .await;
    cluster
        .prefill
        .iter_mut()
        .chain(&mut cluster.decode)
        .for_each(Sim::kill);
    eventually("descriptors are back to where they began", async || {
        process.descriptors() <= own
    })
    .await;
}
