//! What a request's metrics, headers, trace and log line say about it.

use hyper::{
    HeaderMap, Response, StatusCode,
    header::{HeaderName, HeaderValue},
};
use tokio::time::Instant;

use super::{Request, headers};
use crate::{
    error::{Error, Outcome},
    generation::{Record, blame},
    observe::series,
    stream::{Content, Served},
};

const PREFILL: HeaderName = HeaderName::from_static("x-pdproxy-prefill");
const DECODE: HeaderName = HeaderName::from_static("x-pdproxy-decode");
const PREDICTED_HITS: HeaderName = HeaderName::from_static("x-pdproxy-predicted-cached-tokens");

#[derive(Default)]
pub(crate) struct Report {
    /// `None` if the client left before the response's head.
    pub status: Option<StatusCode>,
    /// `None` if it left before the response's end.
    pub outcome: Option<Outcome>,
    /// The record of its first generation, which gives its times. A list's has the slots of its first answer.
    pub first: Option<Record>,
    /// How often its stream was resumed, and the latest generation. Its attempts include the earlier resumes'.
    pub resumed: Option<Box<(u32, Record)>>,
    pub is_list: bool,
    /// It has asked for generated text, and has had neither an answer nor an error.
    awaits_text: bool,
    has_answer: bool,
}

impl Report {
    pub fn outcome(&self) -> Outcome {
        self.outcome.unwrap_or(Outcome::Aborted)
    }

    /// The generation that has the stream now.
    pub fn latest(&self) -> Option<&Record> {
        let resumed = self.resumed.as_ref().map(|resumed| &resumed.1);
        resumed.or(self.first.as_ref())
    }

    pub fn note_attempts(&mut self, record: &Record, asks_for_text: bool) {
        if !self.is_list {
            self.first = Some(record.clone());
            self.awaits_text = asks_for_text && !self.has_answer;
        } else if let Some(list) = &mut self.first
            && list.decode.is_none()
            && record.first_output.is_some()
        {
            list.prefill.clone_from(&record.prefill);
            list.decode.clone_from(&record.decode);
            list.decode_only = record.decode_only;
        }
    }

    /// Call this when a request for generated text has its answer or its error.
    pub fn note_answer(&mut self, request: &Request, record: &Record, error: Option<&Error>) {
        if self.is_list {
            return;
        }
        self.has_answer = true;
        let metrics = &request.context.metrics;
        if request.context.config.workers.disaggregated {
            metrics.as_vllm_router(request.route, request.arrived.elapsed(), error);
        }
        if let Some(first_token) = record.first_token() {
            metrics.first_token(first_token - request.arrived);
            if let Some(second) = record.second_token() {
                metrics::histogram!(series::SECOND_TOKEN).record(second - request.arrived);
            }
            for (phase, length) in record.phases(request.arrived) {
                metrics.phases.record(&[phase], length);
            }
        }
    }

    pub fn note_resume(&mut self, record: &Record) {
        if !self.is_list {
            let times = self.resumed.as_ref().map_or(0, |resumed| resumed.0);
            let mut record = record.clone();
            record.attempts += self.latest().map_or(0, |latest| latest.attempts);
            self.resumed = Some(Box::new((times + 1, record)));
        }
    }

    pub fn begin_list(&mut self, request: &Request) {
        self.is_list = true;
        self.first.insert(Record::new(request.id)).first_attempt = Some(Instant::now());
    }

    pub fn end_list(&mut self, request: &Request, served: &Served) {
        if let Some(first) = &mut self.first {
            first.first_output = served.is_ok().then(Instant::now);
        }
        let (metrics, waited) = (&request.context.metrics, request.arrived.elapsed());
        metrics.as_vllm_router(request.route, waited, served.as_ref().err());
        if matches!(served.as_ref().map(Response::body), Ok(Content::Events(_))) {
            metrics.first_token(waited);
        }
    }

    pub fn describe_slots(&self) -> [Option<String>; 2] {
        self.latest()
            .map(Record::describe_slots)
            .unwrap_or_default()
    }

    pub(super) fn add_headers(&self, request: &Request, response: &mut HeaderMap) {
        headers::set_request_id(response, request.id);
        if !request.context.config.routing.routing_headers {
            return;
        }
        for (name, text) in [PREFILL, DECODE].into_iter().zip(self.describe_slots()) {
            if let Some(Ok(value)) = text.map(HeaderValue::try_from) {
                response.insert(name, value);
            }
        }
        if let Some(placement) = self.latest().and_then(Record::computing_slot) {
            response.insert(PREDICTED_HITS, placement.predicted_hits.into());
        }
    }

    /// Counts a request that has ended.
    pub(super) fn count(&self, request: &Request) {
        let (outcome, metrics) = (self.outcome(), &request.context.metrics);
        let took = request.arrived.elapsed();
        metrics.request_ended(request.route, outcome, took, request.is_forwarded);
        if outcome.is_our_failure() && request.is_forwarded {
            let placement = self.latest().and_then(|record| record.decode.as_ref());
            let model = placement.and_then(|placed| placed.slot.view.info.model.as_deref());
            metrics.failures.note(model, outcome);
        }
        if let Some(tenant) = request.tenant.as_ref().filter(|_| request.is_forwarded) {
            tenant.count_outcome(outcome);
        }
        if let Some(record) = &self.first
            && let Some(due) = record.due
        {
            match record.first_token() {
                Some(first_token) => metrics.on_time("ttft", first_token <= due),
                None if request.arrived + took > due => metrics.on_time("ttft", false),
                None => {}
            }
        }
        if let Some(record) = self.first.as_ref().filter(|_| self.awaits_text) {
            blame::note_abandoned(record);
        }
        let decode = self.latest().and_then(|record| record.decode.as_ref());
        let group = decode
            .map(|decode| &decode.slot.view.group)
            .filter(|group| group.is_counted);
        let Some(name) = group.and_then(|group| group.name.clone()) else {
            return;
        };
        if let Some(first_token) = self.first.as_ref().and_then(Record::first_token) {
            metrics::histogram!(series::GROUP_FIRST_TOKEN, "group" => name.clone())
                .record(first_token - request.arrived);
        }
        metrics::counter!(series::GROUP_REQUESTS, "group" => name, "outcome" => outcome.label())
            .increment(1);
    }
}
