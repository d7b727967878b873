//! Records where a request went and when, and reports that in the metrics, the trace and the
//! response's headers.

use std::{cell::RefCell, net::IpAddr, rc::Rc, sync::Arc};

use hyper::{
    HeaderMap, StatusCode,
    header::{HeaderName, HeaderValue},
    http::request::Parts,
};
use tokio::time::Instant;

use super::{context::ShardContext, headers, phases::Phases};
use crate::{
    body::DecodeOnlyReason,
    connector::AttemptId,
    error::{Error, Outcome},
    fleet::Worker,
    observe::{ShardMetrics, Span, TRACEPARENT, Tracer, series},
    routing::{Placement, planner::Plan},
    scheduler::{CountedBy, Tenant, Tokens},
    stream::Meter,
};

const PREFILL: HeaderName = HeaderName::from_static("x-pdproxy-prefill");
const DECODE: HeaderName = HeaderName::from_static("x-pdproxy-decode");
const PREDICTED_HITS: HeaderName = HeaderName::from_static("x-pdproxy-predicted-cached-tokens");
const MAX_LOGGED_ID: usize = 128;

/// Who sent a request.
#[derive(Clone)]
pub(crate) struct Caller {
    pub peer: IpAddr,
    pub request_id: Option<HeaderValue>,
}

pub(crate) struct RequestRecord {
    pub route: &'static str,
    pub caller: Caller,
    /// Present if any flag needs tenants.
    pub tenant: Option<Arc<Tenant>>,
    /// Present if tokens are counted or logged. The response's body and the parts share it.
    pub meter: Option<Rc<RefCell<Meter>>>,
    /// False for probes and whatever else the proxy answers by itself.
    pub is_forwarded: bool,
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
    first_token: Option<Instant>,
    phases: Phases,
}

impl RequestRecord {
    pub fn new(route: &'static str, caller: Caller) -> Self {
        Self {
            route,
            caller,
            tenant: None,
            meter: None,
            is_forwarded: false,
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
            id: self.id.another(),
            tenant: self.tenant.clone(),
            meter: self.meter.clone(),
            is_forwarded: true,
            ..Self::new(self.route, self.caller.clone())
        }
    }

    /// Has the record of a stream's new leg speak for the request from now on.
    pub fn hand_over(&mut self, next: &mut Self) {
        next.resumed = Some(Box::new(Resumed {
            times: self.resumed.as_ref().map_or(1, |resumed| resumed.times + 1),
            first_token: self.first_token(),
            phases: self.phases(),
        }));
        next.span = self.span.take();
        (next.arrived, next.status) = (self.arrived, self.status);
        next.attempts += self.attempts;
        next.is_part = std::mem::replace(&mut self.is_part, true);
    }

    /// The id that the client is given.
    pub fn request_id(&self) -> AttemptId {
        self.id.of_request()
    }

    pub fn client_id(&self) -> Option<String> {
        let id = self.caller.request_id.as_ref()?.as_bytes();
        Some(String::from_utf8_lossy(&id[..id.len().min(MAX_LOGGED_ID)]).into_owned())
    }

    pub fn resumes(&self) -> Option<u32> {
        self.resumed.as_ref().map(|resumed| resumed.times)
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
        // A request that names no model gets its worker's.
        if let Some(mut meter) = self.meter.as_ref().map(|meter| meter.borrow_mut())
            && meter.model.is_none()
        {
            meter
                .model
                .clone_from(&decode.placement.slot.view.info.model);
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
            self.id = self.id.another();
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
                for (phase, length) in self.phases().lengths(self.arrived) {
                    metrics.phases.record(&[phase], length);
                }
            }
            let load = &decode.slot.load;
            load.record_first_output(first_token - could_begin);
        }
    }

    /// A list of prompts has no attempts of its own.
    pub fn begin_list(&mut self) {
        self.first_attempt = Some(Instant::now());
    }

    /// Like [`Self::measure_generation`], for a list whose parts have counted their own tokens.
    pub fn measure_list(&mut self, context: &ShardContext, has_token: bool, error: Option<&Error>) {
        self.first_output = error.is_none().then(Instant::now);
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

    pub fn phases(&self) -> Phases {
        match &self.resumed {
            Some(resumed) => resumed.phases,
            None => Phases([
                ("queue", self.first_attempt),
                ("retry", self.began.filter(|_| self.attempts > 1)),
                ("prefill", self.prefilled),
                ("handoff", self.prefilled.and(self.stream_opened)),
                ("decode", self.first_output),
            ]),
        }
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

    pub fn add_headers(&self, response: &mut HeaderMap, names_slots: bool) {
        headers::set_request_id(response, self.request_id());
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

    /// Counts the request and ends its span. Returns the tokens that it used, if they were counted.
    pub fn finish(
        &mut self,
        outcome: Outcome,
        metrics: &ShardMetrics,
    ) -> Option<(CountedBy, Tokens)> {
        metrics.request_ended(
            self.route,
            outcome,
            self.arrived.elapsed(),
            self.is_forwarded,
        );
        self.count_for_group(outcome);
        if let Some(tenant) = self.tenant.as_ref().filter(|_| self.is_forwarded) {
            tenant.count_outcome(outcome);
        }
        if let Some(span) = self.span.take() {
            self.end_span(span, outcome);
        }
        let mut meter = self.meter.as_ref()?.borrow_mut();
        meter.finish(outcome, self.first_attempt.is_some())
    }

    fn count_for_group(&self, outcome: Outcome) {
        let group = self.decode.as_ref().map(|decode| &decode.slot.view.group);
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
        span.text("pdproxy.request_id", self.request_id());
        span.text("pdproxy.outcome", outcome.label());
        if let Some(tenant) = &self.tenant {
            span.text("pdproxy.tenant", &tenant.name);
        }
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
}
