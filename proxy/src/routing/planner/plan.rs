//! What the planner is given, and what it returns.

use std::{cell::Cell, sync::Arc};

use super::{FetchAdvice, PrefixFetch};
use crate::{
    body::{Api, DecodeOnlyReason, JsonBody},
    connector::{Delivery, Order},
    fleet::{Cost, Demand, EligibleSlots, GroupKey, Reservation, Slot, WorkerId, WorkerView},
    routing::{Placement, PlacementRequest},
};

pub(crate) struct PlanRequest<'a> {
    pub need: Need<'a>,
    /// The model, session and prompt, which policies go by.
    pub placement: PlacementRequest<'a>,
    pub advice: Advice,
}

impl<'a> PlanRequest<'a> {
    pub fn new(need: Need<'a>, placement: PlacementRequest<'a>) -> Self {
        Self {
            need,
            placement,
            advice: Advice::default(),
        }
    }

    /// An estimate.
    pub fn prompt_tokens(&self) -> u64 {
        match self.need {
            Need::OneEngine { tokens } => tokens,
            _ => self.placement.prompt.tokens,
        }
    }
}

/// What a request needs from the fleet.
#[derive(Clone, Copy)]
pub(crate) enum Need<'a> {
    /// Generated text, which gets a KV transfer if it can have one.
    Generation(TextRequest<'a>),
    /// One engine, as for embeddings. `tokens` estimates the size of the input.
    OneEngine { tokens: u64 },
    /// Any API server, as for `/tokenize`. The request never reaches an engine.
    AnyWorker,
    /// The worker that stores the response with this id.
    StoredResponse(&'a str),
}

#[derive(Clone, Copy)]
pub(crate) struct TextRequest<'a> {
    pub api: Api,
    pub streams: bool,
    /// The most tokens that the answer may have, if the request says.
    pub max_tokens: Option<u64>,
    /// A long prompt is to be cut to whatever fits beside the answer.
    pub truncates: bool,
    /// Set if the body asks for something that a transfer cannot carry.
    pub decode_only: Option<DecodeOnlyReason>,
    /// It asks for the logprobs of its prompt.
    pub scores_prompt: bool,
    /// The id of the stored response that this one continues.
    pub previous_response: Option<&'a str>,
    /// The stream may stay silent for minutes, with no sign that the engine has begun.
    pub starts_silently: bool,
    /// Decode would answer the same if it were given the prompt's ids, and be spared tokenizing.
    pub gains_from_ids: bool,
    /// The client has the routed experts of the prompt's start already.
    pub skips_routed_experts: bool,
    /// A leg can ask for just the start of its prompt.
    pub can_be_cut: bool,
}

impl TextRequest<'_> {
    /// For a request that continues nothing.
    pub fn of(api: Api, body: &JsonBody) -> Self {
        let (streams, decode_only) = (body.streams(), body.decode_only_reason(api));
        Self {
            api,
            streams,
            max_tokens: body.max_tokens(api),
            truncates: body.truncates_to_fit(api),
            decode_only,
            scores_prompt: decode_only.is_some() && body.scores_prompt(api),
            previous_response: None,
            starts_silently: api == Api::Responses && streams && body.hides_reasoning(),
            gains_from_ids: body.gains_from_ids(api),
            skips_routed_experts: body.skips_routed_experts(api),
            can_be_cut: body.can_be_cut(api),
        }
    }

    /// Where decode computes no prompts, the other reasons are outweighed by having no answer at all.
    pub fn rules_out_transfer(self) -> Option<DecodeOnlyReason> {
        match self.decode_only? {
            // Decode's answer would lack them without a word.
            _ if self.scores_prompt => Some(DecodeOnlyReason::PromptLogprobs),
            reason @ (DecodeOnlyReason::PromptList | DecodeOnlyReason::StoredState) => Some(reason),
            _ => None,
        }
    }

    /// Such a prefill worker answers a request for one token by itself, which is how evaluations score prompts.
    pub fn suits_prefill_alone(self) -> bool {
        self.scores_prompt && matches!(self.max_tokens, Some(0 | 1))
    }
}

/// What a request's earlier attempts found.
#[derive(Default)]
pub(crate) struct History {
    /// Workers that failed the request. They are used again only if there is no other.
    pub failed: Vec<WorkerId>,
    /// Prefill workers that may have been the cause. They are used again before those that failed.
    pub suspected: Vec<WorkerId>,
    /// Why another transfer would fare no better than the last one.
    pub decode_only: Option<DecodeOnlyReason>,
    /// The prefill slot that still holds the prompt's blocks, which any of its partners can fetch.
    pub prefilled_on: Option<Slot>,
    /// The outcome of a [`NextStep::FindStored`].
    pub stored_on: Option<Arc<WorkerView>>,
    /// The group whose weights began the answer that this request continues.
    pub group: Option<GroupKey>,
    /// The hash of the group whose slots the request has waited for.
    pub queued_for_group: Option<u64>,
    /// The decode slot that is still running the answer that this request continues.
    pub moves_from: Option<Slot>,
}

/// What the scheduler has found for a request.
#[derive(Default)]
pub(crate) struct Advice {
    /// The first plan takes it.
    pub chosen: Cell<Option<Chosen>>,
    /// The same, if the chosen slot should fetch a prefix first.
    pub fetch: Cell<Option<Box<FetchAdvice>>>,
    /// What some decode slot has room for.
    pub demand: Option<Demand>,
    /// See `Timing::attention`.
    pub attention: f64,
}

pub(crate) enum Chosen {
    Prefill(Placement),
    /// A decode slot that is to serve the request with no transfer.
    Alone(Placement),
}

impl History {
    pub fn is_untried(&self, slot: &Slot) -> bool {
        !self.failed.contains(&slot.worker().id)
    }

    pub fn has_untried_partner(&self, prefill: &Slot, eligible: &EligibleSlots) -> bool {
        let partners = eligible.partners_of(prefill);
        partners.is_some_and(|set| set.slots.iter().any(|slot| self.is_untried(slot)))
    }
}

#[allow(
    clippy::large_enum_variant,
    reason = "boxing would cost every request an allocation"
)]
pub(crate) enum NextStep {
    Attempt(Plan),
    /// Ask these workers which of them stores the response, and then plan again.
    FindStored(Vec<Arc<WorkerView>>),
}

/// The legs of one attempt.
pub(crate) enum Plan {
    /// Send a prefill leg and a decode leg.
    Transfer(TransferPlan),
    /// Send only a decode leg, which fetches the blocks that [`History::prefilled_on`] holds.
    Redirect {
        decode: PlannedLeg,
        warms_decode: bool,
    },
    /// Send one leg, with no transfer.
    Single {
        leg: PlannedLeg,
        /// False for a request to the API server as a whole, which then chooses the rank itself.
        pins_rank: bool,
        /// Why a disaggregated fleet generates this text without a transfer.
        decode_only: Option<DecodeOnlyReason>,
    },
}

impl Plan {
    /// The slot that the request's first leg goes to.
    pub fn first_slot(&self) -> &Slot {
        match self {
            Self::Transfer(TransferPlan { prefill: leg, .. })
            | Self::Redirect { decode: leg, .. }
            | Self::Single { leg, .. } => &leg.placement.slot,
        }
    }

    pub fn placements(&self) -> impl Iterator<Item = &Placement> {
        let (first, second) = match self {
            Self::Transfer(plan) => (&plan.prefill, Some(&plan.decode)),
            Self::Redirect { decode: leg, .. } | Self::Single { leg, .. } => (leg, None),
        };
        [first].into_iter().chain(second).map(|leg| &leg.placement)
    }

    /// Whether any of its slots publishes KV events.
    pub fn has_slot_with_events(&self) -> bool {
        self.placements()
            .any(|placement| placement.slot.load.cache.has_events())
    }
}

pub(crate) struct TransferPlan {
    pub prefill: PlannedLeg,
    pub decode: PlannedLeg,
    pub delivery: Delivery,
    pub order: Order,
    /// Decode first gets a one-token leg, which puts the KV into its prefix cache. The request then
    /// follows with no transfer.
    pub warms_decode: bool,
    /// Prefill returns the prompt's ids, and decode is given them.
    pub passes_ids: bool,
    /// What prefill fetches before it is sent its leg.
    pub prefix: Option<Box<PrefixFetch>>,
}

pub(crate) struct PlannedLeg {
    pub placement: Placement,
    /// The load that the leg adds to its slot.
    pub cost: Cost,
}

impl PlannedLeg {
    /// Adds the leg's load to its slot, until the result is dropped.
    pub fn reserve(&self) -> Reservation {
        self.placement.slot.reserve(self.cost)
    }
}
