//! Spans of a trace. Each queues itself for export when it is dropped.

use std::time::SystemTime;

use hyper::header::{HeaderName, HeaderValue};
use opentelemetry_proto::tonic::{
    common::v1::{AnyValue, KeyValue, any_value::Value},
    trace::v1::{self as otlp, span::SpanKind, status::StatusCode},
};
use tokio::sync::mpsc;

use super::series;

pub(crate) const TRACEPARENT: HeaderName = HeaderName::from_static("traceparent");

/// Spans that wait for the collector. Past this many they are dropped.
const MAX_WAITING: usize = 8192;

pub(crate) type Finished = mpsc::Receiver<otlp::Span>;

#[derive(Clone)]
pub(crate) struct Tracer(mpsc::Sender<otlp::Span>);

pub(crate) struct Span {
    tracer: Tracer,
    trace: u128,
    id: u64,
    data: otlp::Span,
}

fn now() -> u64 {
    SystemTime::UNIX_EPOCH
        .elapsed()
        .unwrap_or_default()
        .as_nanos() as u64
}

pub(crate) fn attribute(key: &str, value: Value) -> KeyValue {
    KeyValue {
        key: key.to_owned(),
        value: Some(AnyValue { value: Some(value) }),
        ..KeyValue::default()
    }
}

/// The trace, the parent span and whether it is sampled.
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
    pub fn new() -> (Self, Finished) {
        let (sender, finished) = mpsc::channel(MAX_WAITING);
        (Self(sender), finished)
    }

    /// `None` if the caller's trace is not sampled.
    pub fn request(&self, name: String, traceparent: Option<&HeaderValue>) -> Option<Box<Span>> {
        match traceparent.and_then(read_traceparent) {
            Some((trace, parent, sampled)) => {
                sampled.then(|| self.span(name, SpanKind::Server, trace, Some(parent)))
            }
            None => Some(self.span(name, SpanKind::Server, rand::random(), None)),
        }
    }

    fn span(&self, name: String, kind: SpanKind, trace: u128, parent: Option<u64>) -> Box<Span> {
        let id = rand::random::<u64>().max(1);
        let data = otlp::Span {
            trace_id: trace.to_be_bytes().into(),
            span_id: id.to_be_bytes().into(),
            parent_span_id: parent
                .map(|parent| parent.to_be_bytes().into())
                .unwrap_or_default(),
            name,
            kind: kind.into(),
            start_time_unix_nano: now(),
            ..otlp::Span::default()
        };
        Box::new(Span {
            tracer: self.clone(),
            trace,
            id,
            data,
        })
    }
}

impl Span {
    pub fn leg(&self, name: &str) -> Box<Self> {
        self.tracer
            .span(name.to_owned(), SpanKind::Client, self.trace, Some(self.id))
    }

    /// The header that makes a worker's spans children of this one.
    pub fn traceparent(&self) -> HeaderValue {
        HeaderValue::try_from(format!("00-{:032x}-{:016x}-01", self.trace, self.id))
            .expect("hex digits are ASCII")
    }

    pub fn text(&mut self, key: &str, value: impl ToString) {
        self.data
            .attributes
            .push(attribute(key, Value::StringValue(value.to_string())));
    }

    pub fn number(&mut self, key: &str, value: impl Into<i64>) {
        self.data
            .attributes
            .push(attribute(key, Value::IntValue(value.into())));
    }

    pub fn fail(&mut self, why: impl ToString) {
        self.data.status = Some(otlp::Status {
            message: why.to_string(),
            code: StatusCode::Error.into(),
        });
    }
}

impl Drop for Span {
    fn drop(&mut self) {
        self.data.end_time_unix_nano = now();
        if self
            .tracer
            .0
            .try_send(std::mem::take(&mut self.data))
            .is_err()
        {
            metrics::counter!(series::SPANS_DROPPED).increment(1);
        }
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
