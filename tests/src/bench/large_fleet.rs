//! Measures what it costs one daemon to admit a large fleet, to keep it, and to route among it.

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    thread,
    time::{Duration, Instant},
};

use rustix::thread::{CpuSet, sched_setaffinity};
use tokio::time::sleep;

use super::{
    canned_workers::{CannedWorkers, RANKS},
    load::{Load, text_prompt},
    subject::Subject,
    table::Row,
};
use crate::harness::{PATIENCE, Ports, Proxy, cgroup::Cgroup};

/// Longer than a worker lasts without a heartbeat.
const WATCH_FOR: Duration = Duration::from_secs(12);

/// The log is read rather than the metrics, whose rendering would count as the proxy's work.
async fn until_joined(proxy: &Proxy, workers: u32) {
    let began = Instant::now();
    while proxy.process.log().matches("(Add ").count() < workers as usize {
        assert!(began.elapsed() < PATIENCE, "the fleet does not settle");
        sleep(Duration::from_millis(50)).await;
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
    let (process, mut fleet) = (
        &proxy.process,
        CannedWorkers::listen(workers, "sim", adapters).await,
    );
    let (is_over, before) = (take_half_of(subject.core), process.cpu_time());
    fleet.register(proxy.ports.discovery);
    until_joined(&proxy, workers).await;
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

/// Returns the microseconds of CPU for each request: those of the thread that serves it, and those of
/// the whole process, which include its probes.
async fn cost_of_request(subject: &Subject, workers: u32) -> [f64; 2] {
    let cgroup = Cgroup::new().ok();
    let proxy = subject.spawn(cgroup.as_ref(), Ports::free(), "--log-level info");
    let (proxy, mut fleet) = (
        proxy.started().await,
        CannedWorkers::listen(workers, "sim", 0).await,
    );
    fleet.register(proxy.ports.discovery);
    until_joined(&proxy, workers).await;

    let load = Load::new(text_prompt(4 << 10), 1, 32, 1000);
    let run = async || {
        load.run(proxy.ports.clients)
            .await
            .expect("all are answered");
        [
            proxy.process.cpu_time_of("shard-"),
            proxy.process.cpu_time(),
        ]
    };
    // The first run opens the connections to the workers.
    let (before, after) = (run().await, run().await);
    [0, 1].map(|index| (after[index] - before[index]).as_secs_f64() * 1e6 / load.requests() as f64)
}

pub async fn report_requests(subjects: &[Subject], rounds: usize) {
    const FLEETS: [(u32, [&str; 2]); 3] = [
        (2, ["2 workers, shard", "2 workers, process"]),
        (100, ["100 workers, shard", "100 workers, process"]),
        (1000, ["1,000 workers, shard", "1,000 workers, process"]),
    ];
    let mut rows = FLEETS.map(|(_, names)| names.map(|name| Row::new(name, "µs", subjects.len())));
    for _ in 0..rounds {
        for ((workers, _), rows) in FLEETS.iter().zip(&mut rows) {
            for (index, subject) in subjects.iter().enumerate() {
                let costs = cost_of_request(subject, *workers).await;
                for (row, cost) in rows.iter_mut().zip(costs) {
                    row.samples[index].push(cost);
                }
            }
        }
    }
    Row::print_head("CPU per request of 4 KiB", subjects);
    rows.iter().flatten().for_each(|row| println!("{row}"));
}
