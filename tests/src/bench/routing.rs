//! What each way of placing requests does to cache hits and to the time to the first token.

use std::{cell::RefCell, time::Duration};

use futures_util::{StreamExt, stream::FuturesUnordered};
use serde_json::Value;
use tokio::time::{Instant, sleep_until};

use super::{
    percentile,
    subject::Subject,
    workloads::{self, LENGTH, LOAD, PREFILL_WORKERS, Turn, Workload},
};
use crate::{
    harness::{Client, Layout, Ports, Proxy, cgroup::Cgroup},
    sim::{Mode, Sim, cache::Chain},
};

/// Caches are cold until then, so earlier requests are left out.
const WARM_UP: Duration = Duration::from_secs(4);

struct Contender<'a> {
    name: &'static str,
    subject: &'a Subject,
    flags: &'static str,
    /// It has a proxy for each prefill worker, and the client chooses.
    is_oracle: bool,
}

struct Run<'a> {
    workload: &'a Workload,
    proxies: Vec<Proxy>,
    prefill: Vec<Sim>,
    began: Instant,
    first_tokens: RefCell<Vec<f64>>,
}

impl Run<'_> {
    /// The oracle weighs as `cache_aware` does, but knows the real caches, queues and load.
    fn proxy_for(&self, body: &Value) -> &Proxy {
        if let [only] = &self.proxies[..] {
            return only;
        }
        let chain = Chain::of(body);
        let wait = |sim: &Sim| {
            let cache = &sim.observed().caches.lock().unwrap()[0];
            let work =
                self.workload.token_time * (chain.tokens - cache.cached_tokens(&chain)) as u32;
            (
                cache.backlog() + work.div_f64(1.0 - LOAD),
                sim.observed().tokens_computed.get(),
            )
        };
        let best = self
            .prefill
            .iter()
            .zip(&self.proxies)
            .min_by_key(|(sim, _)| wait(sim));
        best.expect("there are workers").1
    }

    async fn converse(&self, turns: &[Turn]) {
        for (index, turn) in turns.iter().enumerate() {
            sleep_until(self.began + turn.at).await;
            let body = workloads::body(&turns[..=index]);
            let (address, text, sent) = (
                self.proxy_for(&body).ports.clients,
                body.to_string(),
                Instant::now(),
            );
            let mut client = Client::connect(address).await.expect("the proxy accepts");
            let mut reply = client
                .send("POST /v1/chat/completions", &[], text)
                .await
                .expect("the proxy answers");
            assert!(reply.status == 200, "{}", reply.text().await);
            // A role chunk may come first. Each token's text starts with a space.
            let mut events = Vec::new();
            while memchr::memmem::find(&events, b"\"content\":\" ").is_none() {
                events.extend(
                    reply
                        .chunk()
                        .await
                        .expect("the stream is whole")
                        .expect("a token"),
                );
            }
            if turn.at >= WARM_UP {
                self.first_tokens
                    .borrow_mut()
                    .push(sent.elapsed().as_secs_f64() * 1e3);
            }
            reply.text().await;
        }
    }

    /// Each prefill worker's cached and computed tokens so far.
    fn tokens(&self) -> Vec<[u64; 2]> {
        let observed = self.prefill.iter().map(Sim::observed);
        observed
            .map(|seen| [seen.tokens_cached.get(), seen.tokens_computed.get()])
            .collect()
    }
}

async fn measure(workload: &Workload, contender: &Contender<'_>) -> String {
    let flags = format!(
        "--cache-tokens {} --token-us {}",
        workload.cache_tokens,
        workload.token_time.as_micros()
    );
    let layout = Layout::new(
        Mode::NixlPull,
        &[&*flags; PREFILL_WORKERS],
        &["--step-ms 10"; 4],
    )
    .without_records();
    let (prefill, decode) = layout.0.split_at(PREFILL_WORKERS);
    let fleets: Vec<_> = prefill
        .chunks(if contender.is_oracle {
            1
        } else {
            PREFILL_WORKERS
        })
        .map(|prefill| Layout([prefill, decode].concat()).urls())
        .collect();
    let ((prefill, _decode), cgroup) = (layout.start(Ports::free()), Cgroup::new().ok());
    let mut proxies = Vec::new();
    for fleet in fleets {
        let flags = format!(
            "--vllm-pd-disaggregation --kv-connector nixl {fleet} {}",
            contender.flags
        );
        let proxy = contender
            .subject
            .spawn(cgroup.as_ref(), Ports::free(), &flags);
        proxy.until_all_healthy().await;
        proxies.push(proxy);
    }

    let run = Run {
        workload,
        proxies,
        prefill,
        began: Instant::now(),
        first_tokens: RefCell::default(),
    };
    let traffic: FuturesUnordered<_> = workload
        .conversations
        .iter()
        .map(|turns| run.converse(turns))
        .collect();
    let warm = async {
        sleep_until(run.began + WARM_UP).await;
        run.tokens()
    };
    let (_, before) = tokio::join!(traffic.count(), warm);

    let (after, first_tokens) = (run.tokens(), run.first_tokens.take());
    let column = |index: usize| {
        after
            .iter()
            .zip(&before)
            .map(move |(after, before)| (after[index] - before[index]) as f64)
    };
    let (cached, computed) = (column(0).sum::<f64>(), column(1).sum::<f64>());
    format!(
        "{:.1} | {:.0} | {:.0} | {:.2}",
        100.0 * cached / (cached + computed),
        percentile(&first_tokens, 0.5),
        percentile(&first_tokens, 0.99),
        column(1).fold(0.0, f64::max) * PREFILL_WORKERS as f64 / computed,
    )
}

pub async fn report(ours: &Subject, theirs: &Subject, only: Option<&str>) {
    let contender = |name, subject, flags| Contender {
        name,
        subject,
        flags,
        is_oracle: name == "oracle",
    };
    let contenders = [
        contender("pdproxy's default", ours, ""),
        contender("oracle", ours, ""),
        contender("vllm-router `cache_aware`", theirs, "--policy cache_aware"),
        contender("`least_loaded`", ours, "--policy least_loaded"),
        contender("`round_robin`", ours, "--policy round_robin"),
    ];
    println!("{LENGTH:?} of each workload, less the first {WARM_UP:?}\n");
    println!(
        "| Workload | Placement | Hit rate, % | TTFT p50, ms | p99 | Imbalance |\n|---|---|---|---|---|---|"
    );
    for workload in workloads::all() {
        let is_wanted = |contender: &&Contender<'_>| {
            only.is_none_or(|part| workload.name.contains(part) || contender.name.contains(part))
        };
        for (index, contender) in contenders.iter().filter(is_wanted).enumerate() {
            let name = if index == 0 { workload.name } else { "" };
            println!(
                "| {name} | {} | {} |",
                contender.name,
                measure(&workload, contender).await
            );
        }
    }
}
