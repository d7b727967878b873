//! Writes a request's line in the access log.

use std::time::Duration;

use tracing::{field, info};

use crate::{
    generation::Record,
    observe::log,
    request::{Feature, Request, report::Report},
    scheduler::WaitReason,
};

pub(super) struct AccessLog;

fn milliseconds(length: Duration) -> f64 {
    length.as_micros() as f64 / 1e3
}

impl Feature for AccessLog {
    fn settle(&self, request: &mut Request, report: &Report) {
        let (total, unsent) = (request.arrived.elapsed(), Record::new(request.id));
        let first = report.first.as_ref().unwrap_or(&unsent);
        let latest = report.latest().unwrap_or(&unsent);
        let ended = || first.phases(request.arrived);
        let rest = total.saturating_sub(ended().map(|(_, length)| length).sum());
        let phase = |wanted| {
            let all = ended().chain([(first.current_phase(), rest)]);
            let lengths = all.filter_map(|(phase, length)| (phase == wanted).then_some(length));
            lengths.map(milliseconds).reduce(|a, b| a + b)
        };
        let bill = request.bill.as_deref();
        let tokens = bill.and_then(|bill| bill.used.get());
        let [prefill, decode] = report.describe_slots();
        info!(
            target: log::ACCESS,
            id = field::display(request.id),
            client_id = request.client_id().as_deref(),
            peer = field::display(request.caller.peer),
            route = request.route,
            status = report.status.map(|status| status.as_u16()),
            outcome = report.outcome().label(),
            attempts = latest.attempts,
            resumes = report.resumed.as_ref().map(|resumed| resumed.0),
            prefill,
            decode,
            queue_ms = phase("queue"),
            waited_for = first.waited_for.map(WaitReason::label),
            retry_ms = phase("retry"),
            prefill_ms = phase("prefill"),
            handoff_ms = phase("handoff"),
            decode_ms = phase("decode"),
            early_token_ms = first.early_token.map(|sent| milliseconds(sent - request.arrived)),
            total_ms =  milliseconds(total),
            relay_ms = phase("relay"),
            longest_gap_ms = bill.and_then(|bill| bill.longest_gap.get()).map(milliseconds),
            last_attempt = latest.id.unless_first().map(field::display),
            tenant = request.tenant.as_ref().map(|tenant| &*tenant.name),
            model = bill.and_then(|bill| bill.model.get()),
            prompt_tokens = tokens.map(|tokens| tokens.prompt),
            cached_tokens = tokens.map(|tokens| tokens.cached),
            output_tokens = tokens.map(|tokens| tokens.output),
            tokens_estimated = bill.is_some_and(|bill| bill.is_estimated.get()).then_some(true),
        );
    }
}
