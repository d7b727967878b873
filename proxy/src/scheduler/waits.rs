//! What a request can wait for: a permit, room on prefill, and a share of the retry budget.

use std::{sync::Arc, time::Duration};

use tokio::{
    sync::Semaphore,
    time::{Instant, timeout, timeout_at},
};

use super::{
    Place, Tenants,
    memory::BufferBudget,
    queue::{Claim, Queue, Resource},
    rate::RateLimit,
};
use crate::{
    config::Config,
    error::Error,
    observe::Awaiting,
    request::{Input, Request},
    routing::planner::{History, PlanRequest, Suited},
};

pub(crate) struct Scheduler {
    pub queue: Arc<Queue>,
    pub memory: Arc<BufferBudget>,
    pub rate: RateLimit,
    pub tenants: Option<Tenants>,
    permits: Arc<Semaphore>,
    max_wait: Duration,
    /// `--max-prefill-backlog-tokens`.
    pub max_backlog: Option<u64>,
}

impl Scheduler {
    pub fn new(config: &Config, tenants: Option<Tenants>) -> Self {
        let limits = &config.limits;
        Self {
            queue: Queue::new(limits.queue_size),
            memory: BufferBudget::new(limits.max_buffered_bytes),
            rate: RateLimit::new(limits.rate_limit_tokens_per_second),
            tenants,
            permits: Arc::new(Semaphore::new(limits.max_concurrent_requests as usize)),
            max_wait: limits.queue_timeout,
            max_backlog: config.routing.max_prefill_backlog_tokens.map(Into::into),
        }
    }

    /// Refuses a request that could not be admitted now, before any of its body is read.
    pub fn check_for_room(&self, request: &Request) -> Result<(), Error> {
        if self.permits.available_permits() > 0 {
            return Ok(());
        }
        self.queue
            .check_size(Resource::Permit, &claim(request, true), 0)
    }

    /// A list of prompts is checked as a whole, so that it does not fail half-way for its own parts.
    pub fn admit_list(&self, request: &Request) -> Result<(), Error> {
        if self.max_backlog.is_none() {
            return Ok(());
        }
        self.queue
            .check_size(Resource::Prefill(0), &claim(request, true), 1)
    }

    /// Gives the request one of `--max-concurrent-requests`.
    pub async fn until_permit(&self, request: &Request) -> Result<(), Error> {
        let mut permit = None;
        if self.permits.available_permits() > self.queue.waiting_for_permits() {
            permit = self.permits.clone().try_acquire_owned().ok();
        }
        if permit.is_none() {
            let metrics = &request.context.metrics;
            let _waiting = metrics.waiting.enter(Awaiting::Turn, request.arrived);
            let place = self
                .queue
                .enter(Resource::Permit, claim(request, true), || true)?;
            let wait = async {
                place.until_turn(|| self.permits.available_permits()).await;
                self.permits.clone().acquire_owned().await.ok()
            };
            permit = Box::pin(timeout(self.max_wait, wait)).await.ok().flatten();
            place.end_turn(0);
        }
        let permit = permit.ok_or(Error::Overloaded(
            "no turn came within --queue-timeout-secs",
        ))?;
        request.permit.set(Some(permit));
        Ok(())
    }

    /// Returns once a slot has room for the prompt. If it had to wait, it must be placed before the result is
    /// dropped. Inside a worker's own queue, nothing could reorder it.
    pub async fn until_prefill(
        &self,
        request: &Request,
        input: &Input,
        wanted: &PlanRequest<'_>,
        history: &mut History,
    ) -> Result<Option<Box<Place>>, Error> {
        // A stream that is being resumed has had its turn.
        let Some(limit) = self.max_backlog.filter(|_| !input.is_continuation()) else {
            return Ok(None);
        };
        let context = &request.context;
        let (fleet, planner) = (&context.fleet, &context.shared.planner);
        let Some(suited) = Suited::of(planner, wanted, &fleet.snapshot()) else {
            return Ok(None);
        };
        history.queued_for_group = suited.group;
        let slots = Resource::Prefill(suited.pool(&fleet.snapshot()));
        let room = || suited.with_room(&fleet.snapshot(), limit);
        if self.queue.is_idle(slots) && room() > 0 {
            return Ok(None);
        }
        let metrics = &context.metrics;
        let _waiting = metrics.waiting.enter(Awaiting::Turn, request.arrived);
        let homes = planner
            .router
            .homes_of(suited.slots(&fleet.snapshot()), &wanted.placement);
        let suits_room =
            move || homes.is_empty() || homes.iter().any(|load| load.backlog() < limit);
        let claim = claim(request, !request.report().is_list);
        let place = self.queue.enter(slots, claim, suits_room)?;
        let turn = Box::pin(timeout(self.max_wait, place.until_turn(room))).await;
        turn.map_err(|_| Error::Overloaded("no worker had room within --queue-timeout-secs"))?;
        Ok(Some(place))
    }

    /// Takes one retry from the shard's budget. Returns false if none was to be had by the deadline.
    pub async fn until_retry(&self, request: &Request, deadline: Instant) -> bool {
        let budget = &request.context.retry_budget;
        let of_shard = Resource::Retry(std::ptr::from_ref(budget).addr());
        let Ok(place) = self.queue.enter(of_shard, claim(request, false), || true) else {
            return false;
        };
        let turn = place.until_turn(|| budget.has_room(Instant::now()).into());
        let _ = timeout_at(deadline, turn).await;
        place.end_turn(0);
        budget.withdraw(Instant::now())
    }
}

fn claim(request: &Request, is_bounded: bool) -> Claim<'_> {
    Claim {
        request: std::ptr::from_ref(request).addr(),
        tenant: request.tenant.as_deref(),
        is_bounded,
    }
}
