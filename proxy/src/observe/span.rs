//! The spans of a request and its legs, as thin wrappers around the OpenTelemetry SDK's.
//!
//! A span ends and is queued for export when it is dropped, so no exit path can forget it. Spans
//! are boxed, so that a request without one carries only an empty pointer.

use hyper::header::{HeaderName, HeaderValue};
use opentelemetry::{
    Context, KeyValue, TraceFlags,
    trace::{Span as _, SpanContext, SpanKind, Status, TraceContextExt, TraceState, Tracer as _},
};
use opentelemetry_sdk::trace::SdkTracer;

pub(crate) const TRACEPARENT: HeaderName = HeaderName::from_static("traceparent");

#[derive(Clone)]
pub(crate) struct Tracer(pub(super) SdkTracer);

pub(crate) struct Span {
    tracer: Tracer,
    inner: opentelemetry_sdk::trace::Span,
}

/// Returns the trace's id, the parent span's id and whether the trace is sampled. The SDK's parser
/// is not used, because it accepts ids of the wrong length.
fn read_traceparent(header: &HeaderValue) -> Option<(u128, u64, bool)> {
    let mut parts = header.to_str().ok()?.split('-');
    let mut hex = |digits| {
        let part = parts.next().filter(|part| {
            part.len() == digits && part.bytes().all(|byte| byte.is_ascii_hexdigit())
        })?;
        u128::from_str_radix(part, 16).ok()
    };
    let (version, trace, parent, flags) = (hex(2)?, hex(32)?, hex(16)? as u64, hex(2)?);
    (version != 0xff && trace != 0 && parent != 0).then_some((trace, parent, flags & 1 == 1))
}

impl Tracer {
    /// Starts a request's span. Returns `None` if neither the caller nor the sampler wants the
    /// trace. If only the sampler declines, the span is not exported, but its legs still tell
    /// workers not to sample.
    pub fn request(&self, name: String, traceparent: Option<&HeaderValue>) -> Option<Box<Span>> {
        let caller = traceparent.and_then(read_traceparent);
        let parent = caller.map(|(trace, span, sampled)| {
            let flags = TraceFlags::default().with_sampled(sampled);
            SpanContext::new(trace.into(), span.into(), flags, true, TraceState::NONE)
        });
        let caller_declined = parent.as_ref().is_some_and(|parent| !parent.is_sampled());
        let span = self.start(name, SpanKind::Server, parent);
        (span.inner.is_recording() || !caller_declined).then(|| Box::new(span))
    }

    fn start(&self, name: String, kind: SpanKind, parent: Option<SpanContext>) -> Span {
        let context = parent.map_or_else(Context::new, |parent| {
            Context::new().with_remote_span_context(parent)
        });
        let builder = self.0.span_builder(name).with_kind(kind);
        Span {
            tracer: self.clone(),
            inner: builder.start_with_context(&self.0, &context),
        }
    }
}

impl Span {
    /// Starts a child span for one request to a worker.
    pub fn leg(&self, name: &str) -> Box<Self> {
        self.child(name, SpanKind::Client)
    }

    /// Starts a child span for a part of the request that has legs of its own.
    pub fn part(&self, name: &str) -> Box<Self> {
        self.child(name, SpanKind::Internal)
    }

    fn child(&self, name: &str, kind: SpanKind) -> Box<Self> {
        let parent = Some(self.inner.span_context().clone());
        Box::new(self.tracer.start(name.to_owned(), kind, parent))
    }

    /// The header that makes a worker's spans children of this one.
    pub fn traceparent(&self) -> HeaderValue {
        let context = self.inner.span_context();
        let (trace, span) = (context.trace_id(), context.span_id());
        let sampled = u8::from(context.is_sampled());
        HeaderValue::try_from(format!("00-{trace}-{span}-{sampled:02x}"))
            .expect("hex digits are ASCII")
    }

    pub fn text(&mut self, key: &str, value: impl ToString) {
        if self.inner.is_recording() {
            self.inner
                .set_attribute(KeyValue::new(key.to_owned(), value.to_string()));
        }
    }

    pub fn number(&mut self, key: &str, value: impl Into<i64>) {
        if self.inner.is_recording() {
            self.inner
                .set_attribute(KeyValue::new(key.to_owned(), value.into()));
        }
    }

    pub fn fail(&mut self, why: impl ToString) {
        self.inner.set_status(Status::error(why.to_string()));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_well_formed_traceparent_is_followed() {
        let read = |text: String| read_traceparent(&text.try_into().unwrap());
        assert_eq!(
            read(format!("00-{:032x}-{:016x}-03", 7, 9)),
            Some((7, 9, true))
        );
        assert_eq!(
            read(format!("01-{:032x}-{:016x}-00-later", 7, 9)),
            Some((7, 9, false))
        );
        for text in [
            format!("00-{:032x}-{:016x}-01", 0, 9),
            format!("ff-{:032x}-{:016x}-01", 7, 9),
            format!("00-+{:031x}-{:016x}-01", 7, 9),
            "00-7-9-01".into(),
        ] {
            assert_eq!(read(text), None);
        }
    }
}
