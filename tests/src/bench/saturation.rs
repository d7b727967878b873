//! The most tokens a second that one core relays in time.

use std::time::Duration;

use super::{
    paced::{Listener, STREAMS},
    subject::{Kind, Subject},
    table::figure,
};
use crate::sim::Mode;

const IN_TIME_MS: f64 = 50.0;

struct Rung {
    tokens_per_second: f64,
    p99_delay_ms: f64,
    core_share: f64,
}

/// `None` if tokens came late, or fewer came than were due.
async fn climb(subject: &Subject, mode: Mode, is_http2: bool, pace_micros: u64) -> Option<Rung> {
    let running = subject
        .start(mode, &format!("--pace-us {pace_micros}"))
        .await;
    let (process, length) = (&running.proxy.process, Duration::from_secs(1));
    let listener = if is_http2 {
        Listener::on_one_connection(running.proxy.ports.clients).await
    } else {
        Listener::default()
    };
    let rung = listener.listen(running.proxy.ports.clients, async {
        listener.window(length / 2).await;
        let before = process.cpu_time();
        let heard = listener.window(length).await;
        let core_share = (process.cpu_time() - before).div_duration_f64(length);
        Rung {
            tokens_per_second: heard.tokens_per_second,
            p99_delay_ms: heard.p99_delay_ms,
            core_share,
        }
    });
    let due = STREAMS as f64 * 1e6 / pace_micros as f64;
    rung.await
        .filter(|rung| rung.p99_delay_ms < IN_TIME_MS && rung.tokens_per_second > 0.95 * due)
}

pub async fn report(subjects: &[Subject], mode: Mode) {
    println!(
        "| Proxy | Thousand tokens a second | p99 delay, ms | Its core in use, % |\n|---|---|---|---|"
    );
    let own = subjects
        .iter()
        .filter(|subject| subject.kind == Kind::Pdproxy);
    let runs = subjects.iter().map(|subject| (subject, false));
    for (subject, is_http2) in runs.chain(own.map(|subject| (subject, true))) {
        // The rate doubles until it fails, and the gap is then halved three times.
        let (mut best, mut pace, mut factor) = (None, 16_000.0, 2.0_f64);
        while factor > 1.05 && pace > 10.0 {
            let rung = climb(subject, mode, is_http2, (pace / factor) as u64).await;
            let has_failed = rung.is_none();
            if !has_failed {
                (best, pace) = (rung, pace / factor);
            }
            if has_failed || factor < 2.0 {
                factor = factor.sqrt();
            }
        }
        let cells = best.map_or("fails | |".to_owned(), |rung| {
            format!(
                "{:.0} | {} | {:.0}",
                rung.tokens_per_second / 1e3,
                figure(rung.p99_delay_ms),
                100.0 * rung.core_share
            )
        });
        let how = if is_http2 {
            " on one HTTP/2 connection"
        } else {
            ""
        };
        println!("| {}{how} | {cells} |", subject.name);
    }
}
