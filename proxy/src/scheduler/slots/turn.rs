//! Gives each request its turn. Most find room at once, and never enter the queue.

use std::sync::Arc;

use arc_swap::ArcSwap;
use tokio::time::Instant;

use super::{
    Ticket, WaitReason,
    candidate::{Arrival, Candidate},
    job::Job,
};
use crate::{
    config::Config,
    error::Error,
    fleet::{Fleet, Slot},
    routing::planner::{Advice, PlanRequest, Planner, Suited},
    scheduler::{
        Tenant,
        queue::{Place, Queue},
        waits::{MIN_TOKENS, queue_size_of},
    },
};

pub(super) const QUEUE_IS_FULL: Error =
    Error::Overloaded("the workers are busy and the tenant's queue is full");

pub(crate) struct SlotScheduler {
    pub queue: Arc<Queue<Job>>,
    pub config: ArcSwap<Config>,
    /// False with `--place-at-once`, in a sidecar, and for workers that serve whole requests.
    pub is_on: bool,
}

/// A request's leave to go.
#[derive(Default)]
pub(crate) struct Turn {
    /// Its first token is on time until then.
    pub due: Option<Instant>,
    pub waited_for: Option<WaitReason>,
    pub queued: Option<Box<Queued>>,
    /// The group whose slots it has waited for.
    pub group: Option<u64>,
    pub advice: Advice,
}

/// Holds up the queue until the request's first legs are placed.
pub(crate) struct Queued {
    pub(super) place: Place<Job>,
    pub(super) weight: f64,
    /// What it takes of decode, if that is what tenants are sharing.
    pub(super) decode_cost: Option<u64>,
}

impl Queued {
    /// `tokens` are those that it has given a slot to compute.
    pub fn end(self, tokens: u64) {
        let cost = self.decode_cost.unwrap_or(tokens).max(MIN_TOKENS);
        self.place.end_turn(cost as f64 / self.weight);
    }
}

impl SlotScheduler {
    pub fn new(config: &Arc<Config>) -> Self {
        Self {
            queue: Queue::new(),
            is_on: config.workers.disaggregated
                && config.sidecar.is_none()
                && !config.routing.place_at_once,
            config: config.clone().into(),
        }
    }

    /// Whether a request may wait for a slot at all.
    pub fn may_queue(&self) -> bool {
        self.is_on
            || self
                .config
                .load()
                .routing
                .max_prefill_backlog_tokens
                .is_some()
    }

    /// The queue is bounded, and refuses, only with `--max-prefill-backlog-tokens`.
    pub(super) fn queue_size(&self, tenant: Option<&Tenant>) -> Option<u32> {
        let limit = self.config.load().routing.max_prefill_backlog_tokens;
        limit.map(|_| queue_size_of(tenant, self.config.load().limits.queue_size))
    }

    /// A list of prompts is checked as a whole, so that it does not fail half-way for its own parts.
    pub fn admit_list(&self, tenant: Option<&Tenant>) -> Result<(), Error> {
        let size = self.queue_size(tenant);
        let has_space = size.is_none_or(|size| self.queue.has_space(tenant, size.max(1)));
        if has_space {
            Ok(())
        } else {
            Err(QUEUE_IS_FULL)
        }
    }

    /// Returns once the request should be planned. If it enters the queue, `note_wait` is called and its
    /// result kept meanwhile.
    pub async fn until_turn<W>(
        &self,
        (fleet, planner): (&Fleet, &Planner),
        ticket: &Ticket<'_>,
        wanted: &PlanRequest<'_>,
        note_wait: impl FnOnce() -> W,
    ) -> Result<Turn, Error> {
        let snapshot = fleet.snapshot();
        let Some(suited) = Suited::of(planner, wanted, &snapshot) else {
            return Ok(Turn::default());
        };

        let set = suited.slots(&snapshot);
        // A prompt that is far too long is sent at once, to be refused at once.
        let may_fit = |first: &&Slot| {
            (first.view.info.max_model_len)
                .is_none_or(|most| wanted.prompt_tokens() / 2 <= most.into())
        };
        let Some(family) = set
            .slots
            .first()
            .filter(may_fit)
            .map(|slot| slot.view.family)
        else {
            return Ok(Turn::default());
        };
        let mut turn = Turn {
            group: suited.group,
            ..Turn::default()
        };
        let candidate = Candidate {
            scheduler: self,
            fleet,
            planner,
            ticket,
            wanted,
            suited,
            family,
        };
        let arrival = candidate.try_at_once(&snapshot, set, &mut turn);
        drop(snapshot);
        if arrival != Arrival::Goes {
            let _waiting = note_wait();
            Box::pin(candidate.wait(arrival, &mut turn)).await?;
        }
        Ok(turn)
    }
}
