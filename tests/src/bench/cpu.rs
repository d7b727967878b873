//! CPU time per request and per token, beside other proxies.

use std::time::Duration;

use super::{
    load::{Load, text_prompt},
    spread,
    subject::Subject,
};
use crate::sim::Mode;

struct Work {
    name: &'static str,
    load: Load,
    decode_flags: &'static str,
    per_token: bool,
    /// The most that pdproxy may spend, as a share of what vllm-router does.
    target: f64,
}

fn works() -> [Work; 3] {
    let per_request = |name, load| Work {
        name,
        load,
        decode_flags: "",
        per_token: false,
        target: 1.0 / 3.0,
    };
    [
        per_request(
            "4 KiB request, 32 connections",
            Load::new(text_prompt(4 << 10), 1, 32, 400),
        ),
        per_request(
            "512 KiB prompt with escapes, 4 connections",
            Load::new(text_prompt(512 << 10), 1, 4, 150),
        ),
        Work {
            name: "Token: 256 streams, 16 ms step",
            load: Load {
                stagger: Duration::from_micros(500),
                ..Load::new(text_prompt(256), 250, 256, 1)
            },
            decode_flags: "--step-ms 16",
            per_token: true,
            target: 0.8,
        },
    ]
}

/// Time that all cores have not been idle, which includes the kernel's work for any process.
fn machine_time() -> Duration {
    let uptime = std::fs::read_to_string("/proc/uptime").expect("procfs is mounted");
    let seconds: Vec<f64> = uptime
        .split_whitespace()
        .map(|word| word.parse().expect("a number"))
        .collect();
    let cores = std::fs::read_to_string("/proc/cpuinfo")
        .expect("procfs is mounted")
        .matches("processor")
        .count();
    Duration::from_secs_f64(seconds[0] * cores as f64 - seconds[1])
}

/// Microseconds of CPU for each unit of work: the proxy's, and the whole machine's.
async fn measure(subject: &Subject, mode: Mode, work: &Work) -> [f64; 2] {
    let running = subject.start(mode, work.decode_flags).await;
    let (address, process) = (running.proxy.ports.clients, &running.proxy.process);
    let warm_up = Load::new(text_prompt(256), 1, 8, 20);
    warm_up.run(address).await;

    let before = (process.cpu_time(), machine_time());
    work.load.run(address).await;
    let spent = [
        process.cpu_time() - before.0,
        machine_time().saturating_sub(before.1),
    ];
    let requests = warm_up.requests() + work.load.requests();
    assert_eq!(
        running.transfers(),
        requests as u64,
        "{} skipped transfers",
        subject.name
    );
    let units = work.load.requests() * if work.per_token { work.load.tokens } else { 1 };
    spent.map(|time| time.as_secs_f64() * 1e6 / units as f64)
}

/// Prints a table. With `targets`, the first subject is pdproxy and the second vllm-router.
pub async fn compare(subjects: &[Subject; 2], mode: Mode, rounds: usize, targets: bool) {
    println!(
        "CPU in µs, {mode:?} mode: median (lowest to highest) of {rounds} interleaved rounds\n"
    );
    println!(
        "| Work | {} | {} | Ratio | Whole machine |\n|---|---|---|---|---|",
        subjects[0].name, subjects[1].name
    );
    for work in works() {
        let mut samples = [Vec::new(), Vec::new()];
        for _ in 0..rounds {
            for (subject, samples) in subjects.iter().zip(&mut samples) {
                samples.push(measure(subject, mode, &work).await);
            }
        }
        let column = |index: usize| {
            samples
                .each_ref()
                .map(|samples| spread(samples.iter().map(|sample| sample[index]).collect()))
        };
        let ([first, second], machine) = (column(0), column(1));
        let cell =
            |(median, low, high): (f64, f64, f64)| format!("{median:.1} ({low:.1} to {high:.1})");
        let ratio = first.0 / second.0;
        let verdict = match (targets, ratio <= work.target) {
            (false, _) => String::new(),
            (true, met) => format!(
                ", {} {:.2}",
                if met { "within" } else { "MISSING" },
                work.target
            ),
        };
        println!(
            "| {} | {} | {} | {ratio:.2}{verdict} | {:.1} against {:.1} |",
            work.name,
            cell(first),
            cell(second),
            machine[0].0,
            machine[1].0
        );
    }
}
