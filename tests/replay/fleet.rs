//! Puts one daemon between the clients and the engines, on a clock that jumps to the next event.

use std::{cell::Cell, time::Duration};

use anyhow::Result;
use futures_util::{StreamExt, stream::FuturesUnordered};
use pdproxy::replay::{Address, Daemon, Workers};
use pdproxy_testkit::traffic::{Outcome, Traffic, Turn};
use tokio::{
    sync::oneshot,
    time::{Instant, sleep},
};

use crate::{
    cache::BLOCK_TOKENS,
    engine::{Engine, Leg},
    model::Model,
};

/// Each role's model, and the ranks of each of its workers.
pub struct Layout {
    pub prefill: (Model, Vec<u16>),
    pub decode: (Model, Vec<u16>),
}

pub struct Run {
    pub outcome: Outcome,
    /// Between all tokens of all answers, in seconds.
    pub mean_gap: f64,
}

struct Request<'a> {
    engines: &'a [Engine],
    turn: &'a Turn,
    first_token: &'a dyn Fn(),
    end: Cell<Option<oneshot::Receiver<()>>>,
    /// The sum of all gaps, and their number.
    gaps: &'a Cell<(Duration, u64)>,
}

impl Request<'_> {
    fn send(
        &self,
        (worker, rank): Address,
        output: u64,
        is_transfer: bool,
    ) -> [oneshot::Receiver<()>; 2] {
        let leg = self.leg(self.turn.prompt.tokens, output, is_transfer);
        self.engines[worker].submit(rank, leg)
    }

    /// A leg for the prompt's first `tokens`.
    fn leg(&self, tokens: u64, output: u64, is_transfer: bool) -> Leg {
        let (prompt, tokens) = (&self.turn.prompt, tokens.min(self.turn.prompt.tokens));
        let per_block = (BLOCK_TOKENS / prompt.block_tokens).max(1) as usize;
        let hashes = prompt.hashes().skip(per_block - 1).step_by(per_block);
        let hashes = hashes.take((tokens / BLOCK_TOKENS) as usize).collect();
        Leg {
            hashes,
            prompt: tokens.max(1),
            output,
            is_transfer,
            is_fetch: false,
        }
    }
}

impl Workers for Request<'_> {
    async fn prefill(&self, on: Address) {
        let [_, end] = self.send(on, 1, false);
        let _ = end.await;
    }

    async fn fetch(&self, source: Address, to: Address, tokens: u64) -> u64 {
        // The proxy cuts at vLLM's blocks, which are far smaller.
        let tokens = tokens / BLOCK_TOKENS * BLOCK_TOKENS;
        let leg = |is_transfer| Leg {
            is_fetch: true,
            ..self.leg(tokens, 1, is_transfer)
        };
        let computed = self.engines[source.0].lacks(source.1, &leg(false));
        for ((worker, rank), is_transfer) in [(source, false), (to, true)] {
            let [_, end] = self.engines[worker].submit(rank, leg(is_transfer));
            let _ = end.await;
        }
        computed
    }

    async fn begin_decoding(&self, on: Address, is_transfer: bool) {
        let [first_token, end] = self.send(on, self.turn.output, is_transfer);
        self.end.set(Some(end));
        let _ = first_token.await;
        (self.first_token)();
    }

    async fn finish_decoding(&self) -> u64 {
        let began = Instant::now();
        let _ = self.end.take().expect("decoding has begun").await;
        self.gaps
            .update(|(sum, count)| (sum + began.elapsed(), count + self.turn.output - 1));
        self.turn.output
    }
}

impl Layout {
    pub fn replay(&self, traffic: &Traffic, flags: &str) -> Result<Run> {
        fastrand::seed(1);
        let runtime = tokio::runtime::Builder::new_current_thread()
            .enable_time()
            .start_paused(true)
            .build()?;
        runtime.block_on(self.run(traffic, flags))
    }

    async fn run(&self, traffic: &Traffic, flags: &str) -> Result<Run> {
        let daemon = Daemon::new(flags, &self.prefill.1, &self.decode.1)?;
        let roles = [&self.prefill, &self.decode].into_iter();
        let engines = roles
            .flat_map(|(model, workers)| workers.iter().map(|&ranks| Engine::new(*model, ranks)));
        let (engines, gaps): (Vec<_>, _) = (engines.collect(), Cell::default());
        let serve = async |turn: &Turn, first_token: &dyn Fn()| {
            let request = Request {
                engines: &engines,
                turn,
                first_token,
                end: Cell::new(None),
                gaps: &gaps,
            };
            daemon
                .serve(turn.prompt.body(turn.output), turn.tenant, &request)
                .await
                .is_ok()
        };
        let count =
            || [0, 1].map(|kind| engines.iter().map(|engine| engine.tokens.get()[kind]).sum());
        let upkeep = async {
            loop {
                daemon.read_metrics(|worker| engines[worker].gauges());
                for _ in 0..2 {
                    sleep(Duration::from_millis(500)).await;
                    daemon.tick();
                }
            }
        };
        let steps: FuturesUnordered<_> = engines.iter().map(Engine::run).collect();
        let outcome = tokio::select! {
            biased;
            _ = async { tokio::join!(upkeep, steps.count()) } => unreachable!("engines run for ever"),
            outcome = traffic.play((1.0, self.prefill.0.token_time()), serve, count) => outcome,
        };
        let (sum, count) = gaps.get();
        Ok(Run {
            outcome,
            mean_gap: sum.as_secs_f64() / count as f64,
        })
    }
}
