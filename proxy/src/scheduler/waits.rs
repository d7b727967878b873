//! The scheduler, and its waits for a permit and for a share of the retry budget.

use std::{collections::HashMap, rc::Rc, sync::Arc, time::Duration};

use tokio::{
    sync::Semaphore,
    time::{Instant, timeout, timeout_at},
};

use super::{
    SlotScheduler, Tenant, Tenants,
    memory::BufferBudget,
    order::{FairQueue, Urgency, Waiter},
    queue::{LOOK_EVERY, Place, Queue},
    rate::RateLimit,
};
use crate::{config::Config, error::Error, observe::Awaiting, request::Request, util::semaphore};

/// A turn counts as at least this many tokens, however little it takes.
pub(super) const MIN_TOKENS: u64 = 64;
const NO_PERMIT: Error =
    Error::Overloaded("--max-concurrent-requests are running and the queue is full");

pub(crate) struct Scheduler {
    pub slots: SlotScheduler,
    pub memory: Arc<BufferBudget>,
    pub rate: RateLimit,
    pub tenants: Option<Tenants>,
    permits: Arc<Semaphore>,
    pub for_permits: Arc<Queue<()>>,
    /// Each shard has a budget of its own.
    for_retries: Arc<Queue<()>>,
}

impl Scheduler {
    pub fn new(config: &Arc<Config>, tenants: Option<Tenants>) -> Self {
        let limits = &config.limits;
        Self {
            slots: SlotScheduler::new(config),
            memory: BufferBudget::new(limits.max_buffered_bytes),
            rate: RateLimit::default(),
            tenants,
            permits: Arc::new(Semaphore::new(limits.max_concurrent_requests as usize)),
            for_permits: Queue::new(),
            for_retries: Queue::new(),
        }
    }

    pub fn reconfigure(&self, config: &Arc<Config>) {
        let old = self.slots.config.swap(config.clone());
        self.memory.set_limit(config.limits.max_buffered_bytes);
        semaphore::resize(
            &self.permits,
            old.limits.max_concurrent_requests,
            config.limits.max_concurrent_requests,
        );
    }

    /// Refuses a request that could not be admitted now, before any of its body is read.
    pub fn check_for_room(&self, request: &Request) -> Result<(), Error> {
        let tenant = request.tenant.as_deref();
        let has_room = self.permits.available_permits() > 0
            || (self.for_permits).has_space(
                tenant,
                queue_size_of(tenant, request.context.config.limits.queue_size),
            );
        if has_room { Ok(()) } else { Err(NO_PERMIT) }
    }

    /// Gives the request one of `--max-concurrent-requests`.
    pub async fn until_permit(&self, request: &Request) -> Result<(), Error> {
        let mut permit = None;
        if self.permits.available_permits() > self.for_permits.waiting() {
            permit = self.permits.clone().try_acquire_owned().ok();
        }
        if permit.is_none() {
            let (metrics, tenant) = (&request.context.metrics, request.tenant.as_deref());
            let _waiting = metrics.waiting.enter(Awaiting::Turn, request.arrived);
            let size = Some(queue_size_of(
                tenant,
                request.context.config.limits.queue_size,
            ));
            let place = self
                .for_permits
                .enter(0, tenant, size, in_order_of_arrival(request));
            let place = place.ok_or(NO_PERMIT)?;
            let wait = async {
                until_first_and(&place, || self.permits.available_permits() > 0).await;
                self.permits.clone().acquire_owned().await.ok()
            };
            permit = Box::pin(timeout(request.context.config.limits.queue_timeout, wait))
                .await
                .ok()
                .flatten();
            place.end_turn(MIN_TOKENS as f64 / weight_of(tenant));
        }
        let permit = permit.ok_or(Error::Overloaded(
            "no turn came within --queue-timeout-secs",
        ))?;
        request.permit.set(Some(permit));
        Ok(())
    }

    /// Takes one retry from the shard's budget. Returns false if none was to be had by the deadline.
    pub async fn until_retry(&self, request: &Request, deadline: Instant) -> bool {
        let (budget, tenant) = (&request.context.retry_budget, request.tenant.as_deref());
        let shard = Rc::as_ptr(budget).addr() as u64;
        let Some(place) = self
            .for_retries
            .enter(shard, tenant, None, in_order_of_arrival(request))
        else {
            return false;
        };
        let turn = until_first_and(&place, || budget.has_room(Instant::now()));
        let _ = timeout_at(deadline, turn).await;
        place.end_turn(MIN_TOKENS as f64 / weight_of(tenant));
        budget.withdraw(Instant::now())
    }

    /// Call this about once a second.
    pub fn expire(&self) {
        self.for_permits.expire();
        self.for_retries.expire();
        self.slots.queue.expire();
    }

    /// For each tenant that has requests waiting, their number and the longest wait.
    pub fn by_tenant(&self) -> HashMap<u64, (u32, Duration)> {
        let mut tenants = HashMap::<_, (u32, Duration)>::new();
        let lanes = [&self.for_permits, &self.for_retries].map(|queue| queue.report(false));
        for lane in lanes
            .into_iter()
            .flatten()
            .chain(self.slots.queue.report(false))
        {
            let (waiting, longest) = tenants.entry(lane.tenant).or_default();
            *waiting += lane.waiting;
            *longest = Duration::from_micros(lane.waited_micros.into()).max(*longest);
        }
        tenants
    }
}

pub(super) fn queue_size_of(tenant: Option<&Tenant>, default: u32) -> u32 {
    let own = tenant.and_then(|tenant| tenant.settings.max_queued_requests);
    own.unwrap_or(default)
}

pub(super) fn weight_of(tenant: Option<&Tenant>) -> f64 {
    tenant.map_or(1.0, |tenant| tenant.settings.weight())
}

fn in_order_of_arrival(request: &Request) -> Waiter<()> {
    let now = Instant::now();
    Waiter {
        request: std::ptr::from_ref(request).addr(),
        entered: now,
        urgency: Urgency {
            is_cold: false,
            due: now,
        },
        due_if_late: None,
        tokens: 0,
        job: (),
        wake: Arc::default(),
    }
}

async fn until_first_and(place: &Place<()>, has_room: impl Fn() -> bool) {
    let look = |order: &mut FairQueue<()>, _| {
        if has_room() {
            order.give_turn_to_first();
        }
        LOOK_EVERY
    };
    place.until_turn(look).await;
}
