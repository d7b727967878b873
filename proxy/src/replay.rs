//! One daemon with no sockets, for the virtual fleet in `tests/replay`. It has the real scheduler, planner and
//! policies, and its caller plays the workers. The module is public only so that the caller can be elsewhere.

use std::sync::{Arc, atomic::Ordering::Relaxed};

use anyhow::{Context, Result, anyhow, bail};
use bytes::Bytes;
use tokio::time::{Instant, timeout};

use crate::{
    body::{Api, JsonBody},
    config::Config,
    fleet::{
        CacheConfig, Fleet, LoadReport, Now, Reservation, Sequences, Slot, compare_speeds,
        find_sequence_limits, rebuild, record_load_reports,
    },
    role::Role,
    routing::{
        PlacementRequest,
        estimates::{FetchSample, PrefillSample, PromptSize},
        planner::{
            History, Need, NextStep, Plan, PlanRequest, PlannedLeg, Planner, PrefixFetch,
            TextRequest,
        },
    },
    scheduler::{CountedBy, Scheduler, Targets, Tenants, Ticket, Tokens},
};

const FIRST_PORT: u16 = 8000;
const BLOCK_TOKENS: u32 = 16;

/// A prefill leg with its load, and what it is to fetch first.
type Prefill = (PlannedLeg, Reservation, Option<Box<PrefixFetch>>);

pub struct Daemon {
    fleet: Fleet,
    planner: Planner,
    scheduler: Scheduler,
}

/// What one rank shows at `/metrics`.
pub struct Gauges {
    pub running: u32,
    pub queued: u32,
    pub kv_usage: f64,
    pub kv_tokens: u32,
    pub caches_prefixes: bool,
}

/// A worker's number, and a rank.
pub type Address = (usize, usize);

/// The workers, as a request meets them.
pub trait Workers {
    fn prefill(&self, on: Address) -> impl Future<Output = ()>;
    /// Transfers the prompt's first `tokens`. Returns how many of those the source had to compute.
    fn fetch(&self, source: Address, to: Address, tokens: u64) -> impl Future<Output = u64>;
    /// Returns at the first token. Without `is_transfer`, decode computes the prompt.
    fn begin_decoding(&self, on: Address, is_transfer: bool) -> impl Future<Output = ()>;
    /// Returns the answer's length at its end.
    fn finish_decoding(&self) -> impl Future<Output = u64>;
}

fn address_of(slot: &Slot) -> Address {
    let port = slot.worker().spec.endpoint.port;
    ((port - FIRST_PORT).into(), slot.rank.into())
}

impl Daemon {
    /// Each worker is given by its ranks. They are numbered from the first prefill worker.
    pub fn new(flags: &str, prefill: &[u16], decode: &[u16]) -> Result<Self> {
        let flags = format!("--vllm-pd-disaggregation --kv-connector nixl {flags}");
        let config = Arc::new(Config::for_plain_workers(&flags));
        let fleet = Fleet::new(config.clone(), None);
        let roles = [(Role::Prefill, prefill), (Role::Decode, decode)];
        let workers = roles
            .into_iter()
            .flat_map(|(role, all)| all.iter().map(move |&ranks| (role, ranks)));
        for ((role, ranks), port) in workers.zip(FIRST_PORT..) {
            fleet.add_example(role, &format!("10.0.0.1:{port}"), ranks);
        }
        for worker in fleet.snapshot().views().iter().map(|view| &view.worker) {
            let cache = CacheConfig {
                block_size: Some(BLOCK_TOKENS),
                dtype: None,
                is_hybrid: false,
                is_consumer: true,
            };
            fleet.learn(worker, |info| {
                (info.cache, info.version) = (Some(cache), "0.36.0".parse().ok())
            });
            worker.uses_pulls.store(true, Relaxed);
        }
        rebuild(&fleet);
        Ok(Self {
            fleet,
            scheduler: Scheduler::new(&config, Tenants::read(&config)?),
            planner: Planner::new(config),
        })
    }

    /// Does what the control thread does twice a second.
    pub fn tick(&self) {
        compare_speeds(&self.fleet, |family| {
            self.planner.router.estimates.of(family).timing.pace()
        });
        self.scheduler.expire();
    }

    /// Takes a reading of every worker's metrics.
    pub fn read_metrics(&self, gauges_of: impl Fn(usize) -> Vec<Gauges>) {
        for view in self.fleet.snapshot().views() {
            let (worker, gauges) = (&view.worker, gauges_of(address_of(&Slot::new(view, 0)).0));
            let report = |rank: &Gauges| LoadReport {
                requests: rank.running + rank.queued,
                kv_usage: rank.kv_usage,
                kv_tokens: Some(rank.kv_tokens),
                lacks_prefix_cache: !rank.caches_prefixes,
                max_sequences: None,
            };
            let sequences = gauges.iter().map(|rank| Sequences {
                running: rank.running,
                queued: rank.queued,
            });
            let mut reports: Vec<_> = gauges.iter().map(report).collect();
            find_sequence_limits(worker, &mut reports, &sequences.collect::<Vec<_>>());
            record_load_reports(&self.fleet, worker, reports, &worker.leg_counts());
        }
    }

    /// Serves a streamed chat, and tells the scheduler what a generation would.
    pub async fn serve(
        &self,
        body: Bytes,
        tenant: Option<&str>,
        workers: &impl Workers,
    ) -> Result<()> {
        let directory = self
            .scheduler
            .tenants
            .as_ref()
            .map(|tenants| tenants.current().clone());
        let tenant = tenant
            .map(|name| directory.as_ref()?.named(name))
            .map(|found| found.context("no such tenant"));
        let (tenant, body) = (tenant.transpose()?, JsonBody::scan(body)?);
        let placement = PlacementRequest::new(body.model(), None, body.prompt(Api::Chat));
        let mut wanted = PlanRequest::new(
            Need::Generation(TextRequest::of(Api::Chat, &body)),
            placement,
        );
        let ticket = Ticket {
            request: std::ptr::from_ref(&wanted).addr(),
            is_of_list: false,
            tenant: tenant.map(Arc::as_ref),
            arrived: Instant::now(),
            targets: Targets::of(&self.fleet.config().routing, tenant.map(Arc::as_ref)),
        };
        let (prefill, mut decode, mut load) = self.place(&ticket, &mut wanted).await?;
        let (router, is_transfer) = (&self.planner.router, prefill.is_some());
        if let Some((mut leg, mut load, fetch)) = prefill {
            if let Some(fetch) = fetch {
                self.fetch(*fetch, &mut leg, workers).await;
                load = leg.reserve();
            }
            self.prefill(&leg, load, wanted.prompt_tokens(), workers)
                .await;
        }

        let sent = Instant::now();
        workers
            .begin_decoding(address_of(&decode.placement.slot), is_transfer)
            .await;
        load.prefilled();
        router.note_decoding(&mut decode.placement, &wanted.placement);
        let (slot, first_token) = (&decode.placement.slot, Instant::now());
        if is_transfer && self.scheduler.slots.is_on {
            router.estimates.note_handoff(slot, first_token - sent);
        }
        let output = workers.finish_decoding().await;
        router
            .estimates
            .note_gap(slot, first_token.elapsed() / output.max(1) as u32);
        if let Some(Ok(mut open)) = tenant.map(|tenant| tenant.admit(false)) {
            open.count(
                "",
                CountedBy::Worker,
                Tokens {
                    output,
                    ..Tokens::default()
                },
            );
        }
        Ok(())
    }

    async fn place(
        &self,
        ticket: &Ticket<'_>,
        wanted: &mut PlanRequest<'_>,
    ) -> Result<(Option<Prefill>, PlannedLeg, Reservation)> {
        let (slots, mut queued) = (&self.scheduler.slots, None);
        if slots.may_queue() {
            let turn = slots.until_turn((&self.fleet, &self.planner), ticket, wanted, || ());
            let turn = turn.await.map_err(|error| anyhow!("{error}"))?;
            (queued, wanted.advice) = (turn.queued, turn.advice);
        }
        let (prefill, fetch, decode) =
            match self
                .planner
                .plan(wanted, &self.fleet.snapshot(), &History::default())
            {
                Ok(NextStep::Attempt(Plan::Transfer(plan))) => {
                    (Some(plan.prefill), plan.prefix, plan.decode)
                }
                Ok(NextStep::Attempt(Plan::Single { leg, .. })) => (None, None, leg),
                _ => bail!("there is no plan"),
            };
        let (loads, uncached) = (
            (prefill.as_ref().map(PlannedLeg::reserve), decode.reserve()),
            prefill.as_ref().unwrap_or(&decode).cost.uncached,
        );
        if let Some(queued) = queued {
            queued.end(fetch.as_ref().map_or(uncached, |fetch| fetch.rest.uncached));
        }
        Ok((
            prefill.zip(loads.0).map(|(leg, load)| (leg, load, fetch)),
            decode,
            loads.1,
        ))
    }

    async fn fetch(&self, fetch: PrefixFetch, prefill: &mut PlannedLeg, workers: &impl Workers) {
        let PrefixFetch {
            legs,
            advice,
            rest,
            sample,
        } = fetch;
        let (_loads, began) = (
            [legs.prefill.reserve(), legs.decode.reserve()],
            Instant::now(),
        );
        let [source, to] = [&advice.source, &prefill.placement.slot].map(address_of);
        let computed = timeout(advice.limit, workers.fetch(source, to, advice.tokens))
            .await
            .ok();
        let sample = FetchSample {
            took: advice.cost(began.elapsed(), computed.is_some()),
            computed_on_decode: computed.filter(|_| advice.source.view.role() == Role::Decode),
            ..sample
        };

        self.planner
            .router
            .estimates
            .note_fetch(&prefill.placement.slot, sample);
        if computed.is_some() {
            (prefill.placement.cached, prefill.cost) = (advice.cached, rest);
        }
    }

    async fn prefill(
        &self,
        leg: &PlannedLeg,
        load: Reservation,
        tokens: u64,
        workers: &impl Workers,
    ) {
        let (slot, sent) = (&leg.placement.slot, Instant::now());
        let work = slot.load.work_left(Now::read());
        workers.prefill(address_of(slot)).await;
        let took = sent.elapsed();

        slot.worker().speed.record(work, took);
        if self.scheduler.slots.is_on {
            let size = PromptSize {
                tokens,
                cached: leg.placement.cached,
            };
            let ahead = work.saturating_sub(load.work());
            let sample = PrefillSample {
                size,
                ahead,
                took,
                counted: tokens,
            };
            self.planner.router.note_prefill(slot, sample);
        }
    }
}
