//! What it costs daemons to tell each other what they place.

use futures_util::future::join_all;

use super::{
    load::{Load, text_prompt},
    percentile,
    subject::Subject,
};
use crate::{
    harness::{Layout, Ports, Proxy, free_ports},
    sim::Mode,
};

const REQUESTS: usize = 1024;
const PROMPT_BYTES: usize = 32 << 10;

/// The flags with which each of this many daemons exchanges hints with all the others.
pub(super) fn peer_flags(daemons: u16) -> Vec<String> {
    let first = free_ports(daemons);
    let addresses: Vec<_> = (first..first + daemons)
        .map(|port| format!("127.0.0.1:{port}"))
        .collect();
    let peers = addresses.join(" ");
    let flags = |own| format!("--peer-address {own} --peers {peers}");
    addresses.iter().map(flags).collect()
}

/// Returns the CPU time of all daemons for one request, in microseconds.
async fn measure(subject: &Subject, daemons: u16, has_hints: bool, connections: usize) -> f64 {
    let layout = Layout::new(Mode::NixlPull, &[""; 2], &[""; 2]).without_records();
    let fleet = layout.flags();
    let _workers = layout.start(Ports::free());
    let mut proxies = Vec::new();
    for peers in peer_flags(daemons) {
        let flags = format!("{fleet} --ebpf off {}", if has_hints { &peers } else { "" });
        let proxy = subject.spawn(None, Ports::free(), &flags);
        proxy.until_all_healthy().await;
        proxies.push(proxy);
    }
    for proxy in proxies.iter().filter(|_| has_hints) {
        let others = f64::from(daemons - 1);
        proxy.until_metric("pdproxy_peers_connected", others).await;
    }

    let requests_each = REQUESTS / proxies.len() / connections;
    let load = Load::new(text_prompt(PROMPT_BYTES), 1, connections, requests_each);
    let send = async |proxy: &Proxy| load.run(proxy.ports.clients).await.expect("all are served");
    let cpu = || {
        proxies
            .iter()
            .map(|proxy| proxy.process.cpu_time().as_secs_f64())
    };
    let before: f64 = cpu().sum();
    if connections == 1 {
        for proxy in &proxies {
            send(proxy).await;
        }
    } else {
        join_all(proxies.iter().map(send)).await;
    }
    let used = cpu().sum::<f64>() - before;
    for proxy in proxies.iter().filter(|_| has_hints) {
        assert_eq!(proxy.metric("pdproxy_hints_dropped_total").await, 0.0);
    }
    used * 1e6 / REQUESTS as f64
}

pub async fn report(subject: &Subject, rounds: usize) {
    println!("CPU of all daemons for one request, in µs: median of {rounds} rounds\n");
    println!("| Daemons | Requests at once | Without hints | With hints | For each peer |");
    println!("|---|---|---|---|---|");
    for (daemons, connections) in [(8, 1), (8, 8), (32, 1), (32, 8)] {
        let mut samples = [Vec::new(), Vec::new()];
        for _ in 0..rounds {
            for (has_hints, samples) in [false, true].into_iter().zip(&mut samples) {
                samples.push(measure(subject, daemons, has_hints, connections).await);
            }
        }
        let [without, with] = samples.map(|samples| percentile(&samples, 0.5));
        let at_once = match connections {
            1 => 1,
            each => each * usize::from(daemons),
        };
        let each_peer = (with - without) / f64::from(daemons - 1);
        println!("| {daemons} | {at_once} | {without:.0} | {with:.0} | {each_peer:.0} |");
    }
}
