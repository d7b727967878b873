//! Shows that time and memory grow in proportion to the size of bodies and the number of streams.

use super::{
    load::{Load, text_prompt},
    percentile,
    subject::Subject,
};
use crate::sim::Mode;

/// CPU in milliseconds, and the growth of peak memory in MiB.
async fn measure(subject: &Subject, load: &Load, decode_flags: &str) -> [f64; 2] {
    let running = subject.start(Mode::Read, decode_flags).await;
    let process = &running.proxy.process;
    // Forgets the peak that start-up reached.
    std::fs::write(format!("/proc/{}/clear_refs", process.id()), "5").expect("the process is ours");
    let (cpu, memory) = (process.cpu_time(), process.memory("VmRSS"));
    load.run(running.proxy.ports.clients)
        .await
        .expect("all are served");
    let grown = process.memory("VmHWM").saturating_sub(memory);
    [
        (process.cpu_time() - cpu).as_secs_f64() * 1e3,
        grown as f64 / f64::from(1 << 20),
    ]
}

pub async fn report(subject: &Subject, rounds: usize) {
    let bodies = |mebibytes: usize| Load::new(text_prompt(mebibytes << 20), 1, 1, 20);
    let streams = |count| Load::new(text_prompt(1 << 10), 20, count, 1).staggered(300);
    let slow = "--step-ms 250";
    println!("{}: median of {rounds} rounds\n", subject.name);
    println!("| Work | CPU, ms | Peak memory above idle, MiB |\n|---|---|---|");
    for (name, load, decode_flags) in [
        ("20 bodies of 1 MiB, one at a time", bodies(1), ""),
        ("20 bodies of 10 MiB, one at a time", bodies(10), ""),
        ("500 open streams of 20 tokens", streams(500), slow),
        ("5,000 open streams of 20 tokens", streams(5000), slow),
    ] {
        let mut samples = Vec::new();
        for _ in 0..rounds {
            samples.push(measure(subject, &load, decode_flags).await);
        }
        let median = |column: usize| {
            percentile(
                &samples
                    .iter()
                    .map(|sample| sample[column])
                    .collect::<Vec<_>>(),
                0.5,
            )
        };
        let [cpu, memory] = [0, 1].map(median);
        println!("| {name} | {cpu:.0} | {memory:.1} |");
    }
}
