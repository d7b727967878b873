//! Tells of a request's trail: in response headers, in its span and in the access log.

use std::{fmt, net::IpAddr};

use hyper::{
    HeaderMap, StatusCode,
    header::{HeaderName, HeaderValue},
};
use tracing::{field, info};

use crate::{error::Outcome, handoff::Trail, policy::Placement, telemetry::log};

const PREFILL: HeaderName = HeaderName::from_static("x-pdproxy-prefill");
const DECODE: HeaderName = HeaderName::from_static("x-pdproxy-decode");
const MAX_LOGGED_ID: usize = 128;

/// `host:port@rank; reason=cached_prefix; cached=1024`
struct Described<'a>(&'a Placement);

impl fmt::Display for Described<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Placement {
            slot,
            reason,
            cached,
            ..
        } = self.0;
        write!(
            f,
            "{}@{}; reason={}; cached={cached}",
            slot.worker().name,
            slot.rank,
            reason.label()
        )
    }
}

/// What the two headers say, and the log likewise.
fn legs(trail: &Trail) -> [Option<String>; 2] {
    let steps = trail.steps.borrow();
    let describe = |placement: &Option<Placement>| {
        placement
            .as_ref()
            .map(|placement| Described(placement).to_string())
    };
    let skipped = steps
        .alone
        .map(|reason| format!("none; reason={}", reason.label()));
    [
        skipped.or_else(|| describe(&steps.prefill)),
        describe(&steps.decode),
    ]
}

pub(super) fn add_headers(trail: &Trail, headers: &mut HeaderMap) {
    for (name, text) in [PREFILL, DECODE].into_iter().zip(legs(trail)) {
        headers.extend(text.and_then(|text| Some((Some(name), HeaderValue::try_from(text).ok()?))));
    }
}

pub(super) fn end_span(route: &str, status: Option<StatusCode>, outcome: Outcome, trail: &Trail) {
    let Some(mut span) = trail.span.take() else {
        return;
    };
    span.text("http.route", route);
    span.text("pdproxy.request_id", trail.id.get());
    span.text("pdproxy.outcome", outcome.label());
    status.inspect(|status| span.number("http.response.status_code", status.as_u16()));
    for (key, text) in ["pdproxy.prefill", "pdproxy.decode"]
        .into_iter()
        .zip(legs(trail))
    {
        text.inspect(|text| span.text(key, text));
    }
    if outcome.is_our_failure() {
        span.fail(outcome.label());
    }
}

/// Who asked.
pub(super) struct Caller {
    pub peer: IpAddr,
    pub request_id: Option<HeaderValue>,
}

/// `status` is absent if the client left before there was one.
pub(super) fn log(
    caller: &Caller,
    route: &str,
    status: Option<StatusCode>,
    outcome: Outcome,
    trail: &Trail,
) {
    let milliseconds = |length: std::time::Duration| length.as_micros() as f64 / 1e3;
    let phase = |name| {
        trail
            .phases()
            .find(|phase| phase.name == name)
            .map(|phase| milliseconds(phase.length))
    };
    let client_id = caller
        .request_id
        .as_ref()
        .map(|id| String::from_utf8_lossy(&id.as_bytes()[..id.len().min(MAX_LOGGED_ID)]));
    let [prefill, decode] = legs(trail);
    info!(
        target: log::ACCESS,
        id = field::display(trail.id.get()),
        client_id = client_id.as_deref(),
        peer = field::display(caller.peer),
        route,
        status = status.map(|status| status.as_u16()),
        outcome = outcome.label(),
        attempts = trail.steps.borrow().attempts,
        prefill,
        decode,
        queue_ms = phase("queue"),
        retry_ms = phase("retry"),
        prefill_ms = phase("prefill"),
        handoff_ms = phase("handoff"),
        decode_ms = phase("decode"),
        total_ms = milliseconds(trail.arrived.elapsed()),
    );
}
