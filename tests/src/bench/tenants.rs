//! What the queue does for tenants beside a flood of twice the fleet's capacity.

use std::{cell::RefCell, io::Write, ops::Range, rc::Rc, time::Duration};

use fastrand::Rng;
use futures_util::{StreamExt, stream::FuturesUnordered};
use serde_json::json;
use tempfile::NamedTempFile;
use tokio::time::{Instant, sleep_until, timeout_at};

use super::{hints, percentile, subject::Subject, workloads};
use crate::{
    harness::{Client, Layout, Ports, Proxy, cgroup::Cgroup},
    sim::{Mode, Sim},
};

const PREFILL_WORKERS: usize = 4;
const TOKEN_MICROS: u32 = 30;
/// Tokens a second.
const CAPACITY: f64 = PREFILL_WORKERS as f64 * 1e6 / TOKEN_MICROS as f64;
const BACKLOG: u32 = 4000;
/// The documents fit the caches only if each is kept on one worker.
const DOCUMENTS: usize = 160;
const DOCUMENT_TOKENS: usize = 2000;
const CACHE_TOKENS: u32 = 200_000;
/// The caches fill under a light load until the flood begins, and then the queues get some time to fill.
const FLOOD_FROM: Duration = Duration::from_secs(6);
const MEASURED: Range<Duration> = Duration::from_secs(10)..Duration::from_secs(30);

const TENANTS: &str = "[tenants.chat]\nkeys = ['chat']\npriority = 10\n\
                       [tenants.heavy]\nkeys = ['heavy']\nweight = 3\n\
                       [tenants.light]\nkeys = ['light']\n";

/// One tenant's requests, which arrive at random whether or not earlier ones were answered.
#[derive(Clone)]
struct Traffic {
    tenant: &'static str,
    /// The share of the fleet's capacity that their new tokens ask for.
    load: f64,
    new_tokens: usize,
    has_document: bool,
    daemons: Range<usize>,
}

struct Served {
    tenant: &'static str,
    new_tokens: usize,
    first_token: Duration,
}

struct Figures {
    /// The requests whose first token came in the measured time.
    served: Vec<Served>,
    hit_rate: f64,
}

impl Figures {
    fn p99_ms(&self, tenant: &str) -> f64 {
        let own = self.served.iter().filter(|served| served.tenant == tenant);
        let waits: Vec<_> = own
            .map(|served| served.first_token.as_secs_f64() * 1e3)
            .collect();
        percentile(&waits, 0.99)
    }

    /// New prompt tokens a second, of one tenant or of all.
    fn throughput(&self, tenant: Option<&str>) -> f64 {
        let own = self
            .served
            .iter()
            .filter(|served| tenant.is_none_or(|name| name == served.tenant));
        own.map(|served| served.new_tokens as f64).sum::<f64>()
            / (MEASURED.end - MEASURED.start).as_secs_f64()
    }
}

struct Arrival<'a> {
    at: Duration,
    traffic: &'a Traffic,
    daemon: usize,
    body: String,
}

fn arrivals(traffic: &[Traffic]) -> Vec<Arrival<'_>> {
    let mut rng = Rng::with_seed(1);
    let documents: Vec<Rc<str>> = (0..DOCUMENTS)
        .map(|_| workloads::text(&mut rng, DOCUMENT_TOKENS))
        .collect();
    let mut all = Vec::new();
    for traffic in traffic {
        let mut at = Duration::ZERO;
        while at < MEASURED.end {
            let document = if traffic.has_document {
                &documents[rng.usize(..DOCUMENTS)]
            } else {
                ""
            };
            let prompt = format!(
                "{document}{}",
                workloads::text(&mut rng, traffic.new_tokens)
            );
            all.push(Arrival {
                at,
                traffic,
                daemon: rng.usize(traffic.daemons.clone()),
                body: json!({"model": "sim", "prompt": prompt, "max_tokens": 2, "stream": true})
                    .to_string(),
            });
            let load = if at < FLOOD_FROM {
                traffic.load.min(0.4)
            } else {
                traffic.load
            };
            let gap = Duration::from_secs_f64(traffic.new_tokens as f64 / (load * CAPACITY));
            at += workloads::pause(&mut rng, gap);
        }
    }
    all
}

/// Returns `None` if the request was refused.
async fn first_token(proxy: &Proxy, arrival: Arrival<'_>) -> Option<Served> {
    let (sent, tenant) = (Instant::now(), arrival.traffic.tenant);
    let mut client = Client::connect(proxy.ports.clients)
        .await
        .expect("the proxy accepts");
    let reply = client
        .send(
            "POST /v1/completions",
            &[("x-api-key", tenant)],
            arrival.body,
        )
        .await;
    let mut reply = reply.ok().filter(|reply| reply.status != 429)?;
    assert_eq!(reply.status, 200);
    reply.chunk().await.expect("a token comes");
    let first_token = sent.elapsed();
    reply.text().await;
    Some(Served {
        tenant,
        new_tokens: arrival.traffic.new_tokens,
        first_token,
    })
}

#[derive(Clone, Copy)]
struct Setup {
    daemons: u16,
    is_queued: bool,
    has_kv_events: bool,
}

async fn run(ours: &Subject, setup: Setup, traffic: &[Traffic]) -> Figures {
    let Setup {
        daemons,
        is_queued,
        has_kv_events,
    } = setup;
    let mut file = NamedTempFile::new().expect("a temporary file");
    file.write_all(TENANTS.as_bytes()).expect("there is room");
    let events = if has_kv_events { "--kv-events" } else { "" };
    let worker = format!("--cache-tokens {CACHE_TOKENS} --token-us {TOKEN_MICROS} {events}");
    let layout =
        Layout::new(Mode::NixlPull, &[&*worker; PREFILL_WORKERS], &["", ""]).without_records();
    let mut flags = format!(
        "{} --tenants-file {}",
        layout.flags(),
        file.path().display()
    );
    if is_queued {
        flags += &format!(" --max-prefill-backlog-tokens {BACKLOG}");
    }
    let ((prefill, _decode), cgroup) = (layout.start(Ports::free()), Cgroup::new().ok());
    let mut proxies = Vec::new();
    for peers in hints::peer_flags(daemons) {
        proxies.push(ours.spawn(cgroup.as_ref(), Ports::free(), &format!("{flags} {peers}")));
    }
    for proxy in &proxies {
        proxy.until_all_healthy().await;
        let sources = if has_kv_events {
            PREFILL_WORKERS as f64
        } else {
            0.0
        };
        proxy
            .until_metric("pdproxy_kv_event_sources_connected", sources)
            .await;
        proxy
            .until_metric("pdproxy_peers_connected", (daemons - 1).into())
            .await;
    }

    let (arrivals, served) = (arrivals(traffic), RefCell::new(Vec::new()));
    let began = Instant::now();
    let send = async |arrival: Arrival<'_>| {
        sleep_until(began + arrival.at).await;
        let result = first_token(&proxies[arrival.daemon], arrival).await;
        served
            .borrow_mut()
            .extend(result.filter(|_| MEASURED.contains(&began.elapsed())));
    };
    let requests: FuturesUnordered<_> = arrivals.into_iter().map(&send).collect();
    let warm = async {
        sleep_until(began + MEASURED.start).await;
        cache_totals(&prefill)
    };
    let (_, before) = tokio::join!(timeout_at(began + MEASURED.end, requests.count()), warm);
    let after = cache_totals(&prefill);
    let [cached, computed] = [0, 1].map(|index| (after[index] - before[index]) as f64);
    Figures {
        served: served.take(),
        hit_rate: 100.0 * cached / (cached + computed),
    }
}

/// Cached and computed tokens.
fn cache_totals(prefill: &[Sim]) -> [u64; 2] {
    let observed = || prefill.iter().map(Sim::observed);
    [
        observed().map(|seen| seen.tokens_cached.get()).sum(),
        observed().map(|seen| seen.tokens_computed.get()).sum(),
    ]
}

pub async fn report(ours: &Subject, only: Option<&str>) {
    let is_wanted = |name: &str| only.is_none_or(|part| name.contains(part));
    if is_wanted("priority") {
        report_priority(ours).await;
    }
    if is_wanted("weights") {
        report_weights(ours).await;
    }
}

async fn report_priority(ours: &Subject) {
    let backlog_ms = f64::from(BACKLOG * TOKEN_MICROS) / 1e3;
    println!("\nA backlog of {BACKLOG} tokens takes {backlog_ms} ms.\n");
    println!(
        "| Beside `chat` | Daemons | Its p99 first token, ms | New tokens a second | Hit rate, % |\n|---|---|---|---|---|"
    );
    for (name, daemons, load, is_queued, has_kv_events) in [
        ("Nothing", 1, None, true, true),
        (
            "A flood, without the backlog's limit",
            1,
            Some(2.0),
            false,
            true,
        ),
        ("A flood", 1, Some(2.0), true, true),
        ("A flood", 4, Some(2.0), true, true),
        ("A flood, without KV events", 1, Some(2.0), true, false),
    ] {
        let chat = Traffic {
            tenant: "chat",
            load: 0.1,
            new_tokens: 500,
            has_document: false,
            daemons: 0..daemons.into(),
        };
        let flood = load.map(|load| Traffic {
            tenant: "light",
            load,
            new_tokens: 1000,
            has_document: true,
            ..chat.clone()
        });
        let traffic: Vec<_> = [chat].into_iter().chain(flood).collect();
        let setup = Setup {
            daemons,
            is_queued,
            has_kv_events,
        };
        let figures = run(ours, setup, &traffic).await;
        let (p99, throughput) = (figures.p99_ms("chat"), figures.throughput(None));
        println!(
            "| {name} | {daemons} | {p99:.0} | {throughput:.0} | {:.1} |",
            figures.hit_rate
        );
    }
}

async fn report_weights(ours: &Subject) {
    println!(
        "\n| Weights of 3 and 1 | Ratio of their tokens | New tokens a second |\n|---|---|---|"
    );
    for (name, daemons, heavy, light) in [
        ("One daemon", 1, 0..1, 0..1),
        ("Four daemons", 4, 0..4, 0..4),
        (
            "Four daemons, of which the lighter tenant has three to itself",
            4,
            0..1,
            1..4,
        ),
    ] {
        let traffic =
            [("heavy", 1500, heavy), ("light", 500, light)].map(|(tenant, new_tokens, daemons)| {
                Traffic {
                    tenant,
                    load: 1.0,
                    new_tokens,
                    has_document: false,
                    daemons,
                }
            });
        let setup = Setup {
            daemons,
            is_queued: true,
            has_kv_events: false,
        };
        let figures = run(ours, setup, &traffic).await;
        let ratio = figures.throughput(Some("heavy")) / figures.throughput(Some("light"));
        println!("| {name} | {ratio:.2} | {:.0} |", figures.throughput(None));
    }
}
