//! Records where a request went and when, and reports that in the metrics, the access log, the
//! trace and the response's headers.

use std::{net::IpAddr, sync::Arc, time::Duration};

use hyper::{
    HeaderMap, StatusCode,
    header::{HeaderName, HeaderValue},
    http::request::Parts,
};
use tokio::time::Instant;
use tracing::{field, info};

use super::{context::ShardContext, headers};
use crate::{
    body::DecodeOnlyReason,
    connector::AttemptId,
    error::{Error, Outcome},
    fleet::Worker,
    planner::Plan,
    policy::Placement,
    telemetry::{
        ShardMetrics, log, series,
        span::{Span, TRACEPARENT, Tracer},
    },
};

const PREFILL: HeaderName = HeaderName::from_static("x-pdproxy-prefill");
const DECODE: HeaderName = HeaderName::from_static("x-pdproxy-decode");
const PREDICTED_HITS: HeaderName = HeaderName::from_static("x-pdproxy-predicted-cached-tokens");
const MAX_LOGGED_ID: usize = 128;

/// Who sent a request, for the access log.
pub(crate) struct Caller {
    pub peer: IpAddr,
    pub request_id: Option<HeaderValue>,
}

pub(super) struct RequestRecord {
    route: &'static str,
    caller: Option<Box<Caller>>,
    span: Option<Box<Span>>,
    pub arrived: Instant,
    first_attempt: Option<Instant>,
    pub attempts: u32,
    /// `None` if the client left before the response's head.
    pub status: Option<StatusCode>,
    /// `None` until the response has ended.
    pub outcome: Option<Outcome>,
    /// Another record speaks for the client's request, so this one is neither counted nor logged.
    pub is_part: bool,
    resumed: Option<Box<Resumed>>,

    // The rest describes the latest attempt.
    pub id: AttemptId,
    pub prefill: Option<Placement>,
    /// The slot that gives the answer, with or without disaggregation.
    pub decode: Option<Placement>,
    decode_only: Option<DecodeOnlyReason>,
    pub began: Option<Instant>,
    /// When its decode leg turned to another worker, if it did.
    redirected: Option<Instant>,
    pub prefilled: Option<Instant>,
    /// When a stream's worker sent its head.
    stream_opened: Option<Instant>,
    pub first_output: Option<Instant>,
}

/// What a stream that was resumed keeps of its first leg.
struct Resumed {
    times: u32,
    /// The id that the client was given.
    id: AttemptId,
    first_token: Option<Instant>,
    phases: Phases,
}

/// When each part of the time before the first token ended.
type Phases = [(&'static str, Option<Instant>); 5];

impl RequestRecord {
    pub fn new(route: &'static str, caller: Option<Box<Caller>>) -> Self {
        Self {
            route,
            caller,
            span: None,
            arrived: Instant::now(),
            first_attempt: None,
            attempts: 0,
            status: None,
            outcome: None,
            is_part: false,
            resumed: None,
            id: AttemptId::random(),
            prefill: None,
            decode: None,
            decode_only: None,
            began: None,
            redirected: None,
            prefilled: None,
            stream_opened: None,
            first_output: None,
        }
    }

    /// `name` is that of its span.
    pub fn part(&self, name: &str) -> Self {
        Self {
            span: self.span().map(|span| span.part(name)),
            is_part: true,
            ..Self::new(self.route, None)
        }
    }

    /// Has the record of a stream's new leg speak for the request from now on.
    pub fn hand_over(&mut self, next: &mut Self) {
        next.resumed = Some(Box::new(Resumed {
            times: self.resumed.as_ref().map_or(1, |resumed| resumed.times + 1),
            id: self.client_facing_id(),
            first_token: self.first_token(),
            phases: self.phase_ends(),
        }));
        (next.caller, next.span) = (self.caller.take(), self.span.take());
        (next.arrived, next.status) = (self.arrived, self.status);
        next.attempts += self.attempts;
        next.is_part = std::mem::replace(&mut self.is_part, true);
    }

    fn client_facing_id(&self) -> AttemptId {
        self.resumed.as_ref().map_or(self.id, |resumed| resumed.id)
    }

    pub fn start_span(&mut self, tracer: &Tracer, head: &Parts) {
        let name = format!("{} {}", head.method, self.route);
        self.span = tracer.request(name, head.headers.get(TRACEPARENT));
    }

    pub fn span(&self) -> Option<&Span> {
        self.span.as_deref()
    }

    pub fn begin_attempt(&mut self, plan: &Plan, metrics: &ShardMetrics) {
        let (prefill, decode, decode_only) = match plan {
            Plan::Transfer(plan) => (Some(&plan.prefill), &plan.decode, None),
            Plan::Fetch { decode, .. } => (None, decode, None),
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
        // A fetch goes on with the same prefill, and so with the same id.
        if matches!(plan, Plan::Fetch { .. }) {
            self.redirected = Some(Instant::now());
            return;
        }
        // Workers remember the ids of finished transfers, so a retry needs a new one.
        if self.attempts > 1 {
            self.id = AttemptId::random();
        }
        self.prefill = prefill.map(|leg| leg.placement.clone());
        self.began = Some(Instant::now());
        self.first_attempt = self.first_attempt.or(self.began);
        self.prefilled = None;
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

    /// Records the metrics of a request for generated text, once it has its answer or its error.
    pub fn measure_generation(&self, context: &ShardContext, tokens: u64, error: Option<&Error>) {
        let metrics = &context.metrics;
        if context.config.workers.disaggregated && !self.is_part {
            metrics.as_vllm_router(self.route, self.arrived.elapsed(), error);
        }
        if error.is_some() {
            return;
        }
        let cached = self
            .computing_slot()
            .map_or(0, |placement| placement.cached);
        metrics.prompt_tokens.add(&["cached"], cached);
        let uncached = tokens.saturating_sub(cached);
        metrics.prompt_tokens.add(&["uncached"], uncached);
        if let (Some(first_token), Some(decode), Some(could_begin)) = (
            self.first_token(),
            &self.decode,
            self.began.max(self.prefilled).max(self.redirected),
        ) {
            if !self.is_part {
                metrics.first_token(first_token - self.arrived);
                for (phase, length) in self.phases() {
                    metrics.phases.record(&[phase], length);
                }
            }
            let load = &decode.slot.load;
            load.record_first_output(first_token - could_begin);
        }
    }

    /// The same for a list of prompts, whose parts have counted their own tokens.
    pub fn measure_list(&self, context: &ShardContext, has_token: bool, error: Option<&Error>) {
        let (metrics, waited) = (&context.metrics, self.arrived.elapsed());
        metrics.as_vllm_router(self.route, waited, error);
        if has_token {
            metrics.first_token(waited);
        }
    }

    /// The slot that computes the prompt.
    fn computing_slot(&self) -> Option<&Placement> {
        self.prefill.as_ref().or(self.decode.as_ref())
    }

    /// Only a stream has a first token.
    fn first_token(&self) -> Option<Instant> {
        match &self.resumed {
            Some(resumed) => resumed.first_token,
            None => self.stream_opened.and(self.first_output),
        }
    }

    fn phase_ends(&self) -> Phases {
        self.resumed.as_ref().map_or_else(
            || {
                [
                    ("queue", self.first_attempt),
                    ("retry", self.began.filter(|_| self.attempts > 1)),
                    ("prefill", self.prefilled),
                    ("handoff", self.prefilled.and(self.stream_opened)),
                    ("decode", self.first_token()),
                ]
            },
            |resumed| resumed.phases,
        )
    }

    /// The parts of the time before the first token that have ended, in order and with no gaps.
    fn phases(&self) -> impl Iterator<Item = (&'static str, Duration)> + use<> {
        let mut start = self.arrived;
        self.phase_ends()
            .into_iter()
            .filter_map(move |(phase, end)| {
                // A concurrent decode leg can send its head before prefill ends.
                let end = end?.max(start);
                Some((phase, end - std::mem::replace(&mut start, end)))
            })
    }

    /// The prefill and the decode slot, as in `host:port@rank; reason=cached_prefix; cached=1024`.
    fn describe_slots(&self) -> [Option<String>; 2] {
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

    pub fn add_headers(&self, response: &mut HeaderMap, names_slots: bool) {
        headers::set_request_id(response, self.id);
        if names_slots {
            for (name, text) in [PREFILL, DECODE].into_iter().zip(self.describe_slots()) {
                if let Some(Ok(value)) = text.map(HeaderValue::try_from) {
                    response.insert(name, value);
                }
            }
            if let Some(placement) = self.computing_slot() {
                response.insert(PREDICTED_HITS, placement.predicted_hits.into());
            }
        }
    }

    /// Counts the request, ends its span and writes its line in the access log.
    pub fn finish(&mut self, metrics: &ShardMetrics) {
        if self.is_part {
            return;
        }
        let outcome = self.outcome.unwrap_or(Outcome::Aborted);
        metrics.request_ended(self.route, outcome, self.arrived.elapsed());
        self.count_for_group(outcome);
        if let Some(span) = self.span.take() {
            self.end_span(span, outcome);
        }
        if let Some(caller) = &self.caller {
            self.log(caller, outcome);
        }
    }

    fn count_for_group(&self, outcome: Outcome) {
        let group = self.decode.as_ref().map(|decode| &decode.slot.member.group);
        let Some(name) = group
            .filter(|group| group.is_counted)
            .and_then(|group| group.name.clone())
        else {
            return;
        };
        if let Some(first_token) = self.first_token() {
            metrics::histogram!(series::GROUP_FIRST_TOKEN, "group" => name.clone())
                .record(first_token - self.arrived);
        }
        metrics::counter!(series::GROUP_REQUESTS, "group" => name, "outcome" => outcome.label())
            .increment(1);
    }

    fn end_span(&self, mut span: Box<Span>, outcome: Outcome) {
        span.text("http.route", self.route);
        span.text("pdproxy.request_id", self.client_facing_id());
        span.text("pdproxy.outcome", outcome.label());
        if let Some(status) = self.status {
            span.number("http.response.status_code", status.as_u16());
        }
        let keys = ["pdproxy.prefill", "pdproxy.decode"];
        for (key, text) in keys.into_iter().zip(self.describe_slots()) {
            text.inspect(|text| span.text(key, text));
        }
        if outcome.is_our_failure() {
            span.fail(outcome.label());
        }
    }

    fn log(&self, caller: &Caller, outcome: Outcome) {
        let milliseconds = |length: Duration| length.as_micros() as f64 / 1e3;
        let phase = |wanted| {
            let (_, length) = self.phases().find(|&(phase, _)| phase == wanted)?;
            Some(milliseconds(length))
        };
        let client_id = caller
            .request_id
            .as_ref()
            .map(|id| String::from_utf8_lossy(&id.as_bytes()[..id.len().min(MAX_LOGGED_ID)]));
        let [prefill, decode] = self.describe_slots();
        info!(
            target: log::ACCESS,
            id = field::display(self.client_facing_id()),
            client_id = client_id.as_deref(),
            peer = field::display(caller.peer),
            route = self.route,
            status = self.status.map(|status| status.as_u16()),
            outcome = outcome.label(),
            attempts = self.attempts,
            resumes = self.resumed.as_ref().map(|resumed| resumed.times),
            prefill,
            decode,
            queue_ms = phase("queue"),
            retry_ms = phase("retry"),
            prefill_ms = phase("prefill"),
            handoff_ms = phase("handoff"),
            decode_ms = phase("decode"),
            total_ms = milliseconds(self.arrived.elapsed()),
        );
    }
}
