//! Records where a generation's latest attempt went, and when each of its steps ended.

use std::{sync::Arc, time::Duration};

use tokio::time::Instant;

use crate::{
    body::DecodeOnlyReason,
    connector::AttemptId,
    fleet::Worker,
    observe::{ShardMetrics, series},
    request::ShardContext,
    routing::{Placement, planner::Plan},
    scheduler::WaitReason,
    stream::PromptCounts,
};

#[derive(Clone, Default)]
pub(crate) struct Record {
    pub first_attempt: Option<Instant>,
    pub attempts: u32,
    /// A stream's first token is on time until then.
    pub due: Option<Instant>,
    pub waited_for: Option<WaitReason>,
    /// When prefill's token was sent, with `--early-first-token`.
    pub early_token: Option<Instant>,

    // The rest describes the latest attempt.
    pub id: AttemptId,
    pub prefill: Option<Placement>,
    /// The slot that gives the answer, with or without disaggregation.
    pub decode: Option<Placement>,
    pub decode_only: Option<DecodeOnlyReason>,
    pub began: Option<Instant>,
    /// When its decode leg turned to another worker, if it did.
    redirected: Option<Instant>,
    pub prefilled: Option<Instant>,
    pub prompt: PromptCounts,
    /// When a stream's worker sent its head.
    pub stream_opened: Option<Instant>,
    pub first_output: Option<Instant>,
}

impl Record {
    pub fn new(id: AttemptId) -> Self {
        Self {
            id,
            ..Self::default()
        }
    }

    pub(super) fn note_turn(
        &mut self,
        due: Option<Instant>,
        waited_for: Option<WaitReason>,
        metrics: &ShardMetrics,
    ) {
        (self.due, self.waited_for) = (due, waited_for);
        if let Some(reason) = waited_for {
            metrics.waits.add(&[reason.label()], 1);
        }
    }

    pub(super) fn begin_attempt(&mut self, plan: &Plan, metrics: &ShardMetrics) {
        let (prefill, decode, decode_only) = match plan {
            Plan::Transfer(plan) => (Some(&plan.prefill), &plan.decode, None),
            Plan::Redirect { decode, .. } => (None, decode, None),
            Plan::Single {
                leg, decode_only, ..
            } => (None, leg, *decode_only),
        };
        for leg in prefill.into_iter().chain([decode]) {
            let Placement { slot, reason, .. } = &leg.placement;
            let labels = [slot.worker().spec.role.name(), reason.label()];
            metrics.placements.add(&labels, 1);
        }
        if let (None, Some(reason)) = (self.decode_only, decode_only) {
            metrics::counter!(series::DECODE_ONLY, "reason" => reason.label()).increment(1);
        }
        self.attempts += 1;
        self.decode = Some(decode.placement.clone());
        self.decode_only = decode_only;
        // A redirect goes on with the same prefill, and so with the same id.
        if matches!(plan, Plan::Redirect { .. }) {
            self.redirected = Some(Instant::now());
            return;
        }
        // Workers remember the ids of finished transfers, so a retry needs a new one.
        if self.attempts > 1 {
            self.id = self.id.another();
        }
        self.prefill = prefill.map(|leg| leg.placement.clone());
        self.began = Some(Instant::now());
        self.first_attempt = self.first_attempt.or(self.began);
        self.prefilled = None;
        self.prompt.cached = 0;
    }

    /// The workers of the latest attempt.
    pub fn workers(&self) -> impl Iterator<Item = &Arc<Worker>> {
        let placements = self.prefill.iter().chain(&self.decode);
        placements.map(|placement| placement.slot.worker())
    }

    pub fn note_output(&mut self, stream_opened: Option<Instant>) {
        self.stream_opened = stream_opened;
        self.first_output = Some(Instant::now());
        for placement in self.prefill.iter_mut().chain(&mut self.decode) {
            placement.confirm();
            placement.slot.worker().note_served();
        }
    }

    /// Call this once there is an answer. `tokens` estimates the prompt.
    pub(super) fn measure(&self, context: &ShardContext, tokens: u64) {
        let metrics = &context.metrics;
        let cached = self.computing_slot().map_or(0, |placed| placed.cached);
        let uncached = tokens.saturating_sub(cached);
        metrics.prompt_tokens.add(&["cached"], cached);
        metrics.prompt_tokens.add(&["uncached"], uncached);
        let could_begin = self.began.max(self.prefilled).max(self.redirected);
        if let (Some(first_token), Some(decode), Some(could_begin)) = (
            self.stream_opened.and(self.first_output),
            &self.decode,
            could_begin,
        ) {
            let took = first_token - could_begin;
            decode.slot.load.record_first_output(took);
            if self.prefilled.is_some() && context.scheduler().slots.is_on {
                context.router().estimates.note_handoff(&decode.slot, took);
            }
        }
    }

    /// The slot that computes the prompt.
    pub fn computing_slot(&self) -> Option<&Placement> {
        self.prefill.as_ref().or(self.decode.as_ref())
    }

    /// Only a stream has a first token.
    pub fn first_token(&self) -> Option<Instant> {
        self.early_token
            .or(self.stream_opened.and(self.first_output))
    }

    /// Decode's first token, if prefill's went before it.
    pub fn second_token(&self) -> Option<Instant> {
        self.early_token.and(self.first_output)
    }

    /// The phases that have ended since `start`, with no gap between them.
    pub fn phases(
        &self,
        mut start: Instant,
    ) -> impl Iterator<Item = (&'static str, Duration)> + use<> {
        let ends = [
            ("queue", self.first_attempt),
            ("retry", self.began.filter(|_| self.attempts > 1)),
            ("prefill", self.prefilled),
            ("handoff", self.prefilled.and(self.stream_opened)),
            ("decode", self.first_output),
        ];
        ends.into_iter().filter_map(move |(phase, end)| {
            // A concurrent decode leg can send its head before prefill ends.
            let end = end?.max(start);
            Some((phase, end - std::mem::replace(&mut start, end)))
        })
    }

    /// The phase that follows those that have ended.
    pub fn current_phase(&self) -> &'static str {
        if self.first_output.is_some() {
            "relay"
        } else if self.first_attempt.is_none() {
            "queue"
        } else if self.prefill.is_some() && self.prefilled.is_none() {
            "prefill"
        } else {
            "decode"
        }
    }

    /// The prefill and the decode slot, as in `host:port@rank; reason=cached_prefix; cached=1024`.
    pub fn describe_slots(&self) -> [Option<String>; 2] {
        let describe = |placement: &Placement| {
            let (name, rank) = (&placement.slot.worker().name, placement.slot.rank);
            let (reason, cached) = (placement.reason.label(), placement.cached);
            format!("{name}@{rank}; reason={reason}; cached={cached}")
        };
        let prefill = match self.decode_only {
            Some(reason) => Some(format!("none; reason={}", reason.label())),
            None => self.prefill.as_ref().map(describe),
        };
        [prefill, self.decode.as_ref().map(describe)]
    }
}
