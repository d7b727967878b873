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

/// Microseconds of the proxy's CPU for each unit of work.
async fn measure(subject: &Subject, mode: Mode, work: &Work) -> f64 {
    let running = subject.start(mode, work.decode_flags).await;
    let (address, process) = (running.proxy.ports.clients, &running.proxy.process);
    let warm_up = Load::new(text_prompt(256), 1, 8, 20);
    warm_up.run(address).await;

    let before = process.cpu_time();
    work.load.run(address).await;
    let spent = process.cpu_time() - before;
    assert_eq!(
        running.transfers(),
        (warm_up.requests() + work.load.requests()) as u64,
        "{} skipped transfers",
        subject.name
    );
    let units = work.load.requests() * if work.per_token { work.load.tokens } else { 1 };
    spent.as_secs_f64() * 1e6 / units as f64
}

/// Prints a table. The first subject is pdproxy and the second vllm-router.
pub async fn compare(subjects: &[Subject; 2], mode: Mode, rounds: usize) {
    println!(
        "CPU in µs, {mode:?} mode: median (lowest to highest) of {rounds} interleaved rounds\n"
    );
    println!(
        "| Work | {} | {} | Ratio | Target |\n|---|---|---|---|---|",
        subjects[0].name, subjects[1].name
    );
    for work in works() {
        let mut samples = [Vec::new(), Vec::new()];
        for _ in 0..rounds {
            for (subject, samples) in subjects.iter().zip(&mut samples) {
                samples.push(measure(subject, mode, &work).await);
            }
        }
        let [ours, theirs] = samples.map(spread);
        let cell =
            |(median, low, high): (f64, f64, f64)| format!("{median:.1} ({low:.1} to {high:.1})");
        let ratio = ours.0 / theirs.0;
        let verdict = if ratio <= work.target {
            "met"
        } else {
            "MISSED"
        };
        println!(
            "| {} | {} | {} | {ratio:.2} | {:.2}, {verdict} |",
            work.name,
            cell(ours),
            cell(theirs),
            work.target
        );
    }
}
