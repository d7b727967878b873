//! What clients lose when a proxy is replaced.

use std::time::{Duration, Instant};

use rustix::process::Signal;

use super::subject::Subject;
use crate::{
    sim::Mode,
    upgrade::{DECODE_FLAGS, Tally, take_over},
};

fn row(name: &str, tally: &Tally, time: Duration) {
    let [refused, reset, cut, errors] = tally.lost();
    let rate = (tally.connections.get() + refused) as f64 / time.as_secs_f64();
    println!(
        "| {name} | {rate:.0} | {} | {refused} | {reset} | {cut} | {errors} |",
        tally.served.get()
    );
}

pub async fn report(ours: &Subject, theirs: &Subject, mode: Mode) {
    println!(
        "| Replacement | New connections a second | Served | Refused | Reset | Cut | Error status |"
    );
    println!("|---|---|---|---|---|---|---|");
    for (name, flags) in [
        ("20 takeovers with eBPF", "--ebpf require"),
        ("20 takeovers without", "--ebpf off"),
    ] {
        let subject = Subject {
            flags: flags.to_owned(),
            ..ours.clone()
        };
        let mut running = subject.start(mode, DECODE_FLAGS).await;
        let began = Instant::now();
        let start = |ports, flags: &str| subject.spawn(running.cgroup.as_ref(), ports, flags);
        row(
            name,
            &take_over(20, &mut running.proxy, start).await,
            began.elapsed(),
        );
    }

    let mut running = theirs.start(mode, DECODE_FLAGS).await;
    let (tally, ports, began) = (Tally::default(), running.proxy.ports, Instant::now());
    let restart = async {
        tally.more_served().await;
        running.proxy.process.signal(Signal::TERM);
        running.proxy.process.exit().await;
        running.proxy = theirs.spawn(running.cgroup.as_ref(), ports, "");
        tally.more_served().await;
    };
    tally.during(ports.clients, restart).await;
    row(
        &format!("1 restart of {}", theirs.name),
        &tally,
        began.elapsed(),
    );
}
