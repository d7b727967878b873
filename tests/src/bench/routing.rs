//! What each way of placing requests does to cache hits and to the time to the first token.

use std::{
    cell::{Cell, RefCell},
    fs,
    path::PathBuf,
    time::Duration,
};

use anyhow::Result;
use bytes::Bytes;
use clap::ValueEnum;
use futures_util::{StreamExt, stream::FuturesUnordered};
use tokio::time::{Instant, sleep_until};

use super::{
    contenders::{Contender, Fleet, Prefill},
    percentile,
    subject::Subject,
    trace,
    workloads::{self, Settings, Turn, Workload},
};
use crate::{
    harness::{Client, Proxy},
    sim::{Sim, cache::Chain},
};

/// The oracle's weight for work grows without bound as the load nears 1.
const MAX_ORACLE_LOAD: f64 = 0.9;

#[derive(clap::Args)]
#[group(id = "routing")]
#[command(next_help_heading = "Routing")]
pub struct Options {
    /// Replay this trace, in the Mooncake paper's format or for `scheduling` also a folder of WEKA's sessions, instead of the seeded workloads
    #[arg(long, value_name = "FILE")]
    pub(super) trace: Option<PathBuf>,
    /// Replay only the trace's first requests
    #[arg(long, value_name = "N", requires = "trace")]
    requests: Option<usize>,
    /// Run only these [default: all]
    #[arg(long, value_delimiter = ',')]
    pub(super) contenders: Vec<Contender>,
    #[command(flatten)]
    pub(super) settings: Settings,
}

/// A request that is ready to send, so that the client takes little CPU during a run.
struct Request {
    at: Duration,
    body: Bytes,
    chain: Chain,
    /// A random number that picks the daemon, as a Service would. It is the same in every run.
    draw: usize,
}

fn prepare(conversations: Vec<Vec<Turn>>) -> Vec<Vec<Request>> {
    let mut rng = fastrand::Rng::with_seed(3);
    let requests = |turns: Vec<Turn>| {
        let request = |index: usize| {
            let body = workloads::body(&turns[..=index]);
            Request {
                at: turns[index].at,
                body: body.to_string().into_boxed_str().into_boxed_bytes().into(),
                chain: Chain::of(&body),
                draw: rng.usize(..),
            }
        };
        (0..turns.len()).map(request).collect()
    };
    conversations.into_iter().map(requests).collect()
}

struct Run<'a> {
    workload: &'a Workload,
    contender: Contender,
    fleet: Fleet,
    began: Instant,
    first_tokens: RefCell<Vec<f64>>,
    failures: Cell<u64>,
}

/// Sums since a run began.
struct Totals {
    at: Instant,
    /// Each prefill worker's cached and computed tokens.
    tokens: Vec<[u64; 2]>,
    /// The CPU time of the proxies, and that of the workers and the client.
    cpu: [Duration; 2],
}

struct Figures {
    hit_rate: f64,
    mean_first_token: f64,
    /// The columns that are not compared with a yardstick.
    rest: String,
}

impl Run<'_> {
    /// The oracle weighs as `cache_aware` does, but knows the real caches, queues and load.
    fn proxy_for(&self, request: &Request) -> &Proxy {
        let (proxies, chain) = (&self.fleet.proxies, &request.chain);
        if self.contender != Contender::Oracle {
            return &proxies[request.draw % proxies.len()];
        }
        let load = self.workload.least_load.min(MAX_ORACLE_LOAD);
        let wait = |sim: &Sim| {
            let cache = &sim.observed().caches.lock().unwrap()[0];
            let work =
                self.workload.token_time * (chain.tokens - cache.cached_tokens(chain)) as u32;
            (
                cache.backlog() + work.div_f64(1.0 - load),
                sim.observed().tokens_computed.get(),
            )
        };
        let choices = self.fleet.prefill.iter().zip(proxies);
        let best = choices.min_by_key(|(sim, _)| wait(sim));
        best.expect("there are workers").1
    }

    async fn converse(&self, requests: &[Request]) {
        for request in requests {
            sleep_until(self.began + request.at).await;
            let (address, sent) = (self.proxy_for(request).ports.clients, Instant::now());
            let mut client = Client::connect(address).await.expect("the proxy accepts");
            let reply = client
                .send("POST /v1/chat/completions", &[], request.body.clone())
                .await;
            let Some(mut reply) = reply.ok().filter(|reply| reply.status == 200) else {
                self.failures.update(|count| count + 1);
                continue;
            };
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
            if request.at >= self.workload.warm_up {
                self.first_tokens
                    .borrow_mut()
                    .push(sent.elapsed().as_secs_f64() * 1e3);
            }
            reply.text().await;
        }
    }

    fn totals(&self) -> Totals {
        let observed = self.fleet.prefill.iter().map(Sim::observed);
        let proxies = self.fleet.proxies.iter();
        Totals {
            at: Instant::now(),
            tokens: observed
                .map(|seen| [seen.tokens_cached.get(), seen.tokens_computed.get()])
                .collect(),
            cpu: [
                proxies.map(|proxy| proxy.process.cpu_time()).sum(),
                own_cpu_time(),
            ],
        }
    }

    async fn measure(self, conversations: &[Vec<Request>]) -> Figures {
        let traffic: FuturesUnordered<_> = conversations
            .iter()
            .map(|requests| self.converse(requests))
            .collect();
        let warm = async {
            sleep_until(self.began + self.workload.warm_up).await;
            self.totals()
        };
        let (_, before) = tokio::join!(traffic.count(), warm);

        let (after, first_tokens) = (self.totals(), self.first_tokens.take());
        assert!(!first_tokens.is_empty(), "no request follows the warm-up");
        let column = |index: usize| {
            let workers = after.tokens.iter().zip(&before.tokens);
            workers.map(move |(after, before)| (after[index] - before[index]) as f64)
        };
        let (cached, computed) = (column(0).sum::<f64>(), column(1).sum::<f64>());
        let cpu = |index: usize| {
            let used = after.cpu[index].saturating_sub(before.cpu[index]);
            100.0 * used.div_duration_f64(after.at - before.at)
        };
        Figures {
            hit_rate: 100.0 * cached / (cached + computed),
            mean_first_token: first_tokens.iter().sum::<f64>() / first_tokens.len() as f64,
            rest: format!(
                "{:.0} | {:.0} | {:.2} | {} | {:.0} | {:.0}",
                percentile(&first_tokens, 0.5),
                percentile(&first_tokens, 0.99),
                column(1).fold(0.0, f64::max) * after.tokens.len() as f64 / computed,
                self.failures.get(),
                cpu(0),
                cpu(1),
            ),
        }
    }
}

/// The workers are threads of this process, so this includes them.
fn own_cpu_time() -> Duration {
    let threads = fs::read_dir("/proc/self/task").expect("procfs is mounted");
    let nanos = threads.filter_map(|thread| {
        let stat = fs::read_to_string(thread.ok()?.path().join("schedstat")).ok()?;
        stat.split(' ').next()?.parse::<u64>().ok()
    });
    Duration::from_nanos(nanos.sum())
}

/// A figure divided by the yardstick's, unless that was not run or is 0.
fn ratio(figure: f64, yardstick: Option<f64>) -> String {
    let yardstick = yardstick.filter(|&yardstick| yardstick > 0.0);
    yardstick.map_or_else(String::new, |yardstick| {
        format!("{:.3}", figure / yardstick)
    })
}

pub async fn report(
    ours: &Subject,
    theirs: &Subject,
    only: Option<&str>,
    options: &Options,
) -> Result<()> {
    let mut workloads = match &options.trace {
        Some(path) => vec![trace::read(path, options.requests, &options.settings)?],
        None => workloads::all(&options.settings).into(),
    };
    workloads.retain(|workload| only.is_none_or(|part| workload.name.contains(part)));
    let mut contenders = Contender::value_variants().to_vec();
    contenders.retain(|one| options.contenders.is_empty() || options.contenders.contains(one));
    for mut workload in workloads {
        let conversations = prepare(std::mem::take(&mut workload.conversations));
        println!(
            "\n{}: {} requests in {:?}, less the first {:?}; {} prefill workers that each cache {} tokens and take {:?} a token\n",
            workload.name,
            conversations.iter().flatten().count(),
            workload.length,
            workload.warm_up,
            workload.prefill_workers,
            workload.cache_tokens,
            workload.token_time,
        );
        println!(
            "| Contender | Yardstick | Hit rate, % | Ratio | Mean TTFT, ms | Ratio | p50 | p99 | Imbalance | Failed | Proxies' CPU, % | Workers' CPU, % |\n{}|",
            "|---".repeat(12)
        );
        let mut results = Vec::new();
        for &contender in &contenders {
            let run = Run {
                workload: &workload,
                contender,
                fleet: contender
                    .start(
                        Prefill {
                            workers: workload.prefill_workers,
                            cache_tokens: workload.cache_tokens,
                            token_time: workload.token_time,
                        },
                        ours,
                        theirs,
                    )
                    .await,
                began: Instant::now(),
                first_tokens: RefCell::default(),
                failures: Cell::new(0),
            };
            results.push((contender, run.measure(&conversations).await));
            let figures_of = |wanted| {
                let (_, figures) = results.iter().find(|(one, _)| *one == wanted)?;
                Some(figures)
            };
            let own = figures_of(contender).expect("it has just run");
            let yardstick = figures_of(contender.yardstick());
            println!(
                "| `{}` | `{}` | {:.1} | {} | {:.1} | {} | {} |",
                contender.name(),
                contender.yardstick().name(),
                own.hit_rate,
                ratio(own.hit_rate, yardstick.map(|other| other.hit_rate)),
                own.mean_first_token,
                ratio(
                    own.mean_first_token,
                    yardstick.map(|other| other.mean_first_token)
                ),
                own.rest,
            );
        }
    }
    Ok(())
}
