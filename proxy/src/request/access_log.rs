//! Writes a request's line in the access log.

use std::time::Duration;

use tracing::{field, info};

use super::report::RequestRecord;
use crate::{
    error::Outcome,
    observe::log,
    scheduler::{CountedBy, Tokens},
};

fn milliseconds(length: Duration) -> f64 {
    length.as_micros() as f64 / 1e3
}

pub(crate) fn write(record: &RequestRecord, outcome: Outcome, used: Option<(CountedBy, Tokens)>) {
    let total = record.arrived.elapsed();
    let ended = || record.phases().lengths(record.arrived);
    let rest = total.saturating_sub(ended().map(|(_, length)| length).sum());
    let phase = |wanted| {
        let all = ended().chain([(record.current_phase(), rest)]);
        let lengths = all.filter(|&(phase, _)| phase == wanted);
        lengths
            .map(|(_, length)| milliseconds(length))
            .reduce(|a, b| a + b)
    };
    let meter = record.meter.as_ref().map(|meter| meter.borrow());
    let (meter, tokens) = (meter.as_deref(), used.map(|(_, tokens)| tokens));
    let [prefill, decode] = record.describe_slots();
    info!(
        target: log::ACCESS,
        id = field::display(record.request_id()),
        client_id = record.client_id().as_deref(),
        peer = field::display(record.caller.peer),
        route = record.route,
        status = record.status.map(|status| status.as_u16()),
        outcome = outcome.label(),
        attempts = record.attempts,
        resumes = record.resumes(),
        prefill,
        decode,
        queue_ms = phase("queue"),
        retry_ms = phase("retry"),
        prefill_ms = phase("prefill"),
        handoff_ms = phase("handoff"),
        decode_ms = phase("decode"),
        total_ms = milliseconds(total),
        relay_ms = phase("relay"),
        longest_gap_ms = meter.and_then(|meter| meter.longest_gap).map(milliseconds),
        last_attempt = record.id.unless_first().map(field::display),
        tenant = record.tenant.as_ref().map(|tenant| &*tenant.name),
        model = meter.and_then(|meter| meter.model.as_deref()),
        prompt_tokens = tokens.map(|tokens| tokens.prompt),
        cached_tokens = tokens.map(|tokens| tokens.cached),
        output_tokens = tokens.map(|tokens| tokens.output),
        tokens_estimated = matches!(used, Some((CountedBy::Estimate, _))).then_some(true),
    );
}
