//! Exports finished spans to an OTLP collector, through the OpenTelemetry SDK.
//!
//! A shard only puts a span into a bounded queue. The SDK's thread gathers spans into batches, and
//! the control thread sends them, so a slow collector never delays a token.

mod export;
mod settings;
mod transport;

pub(crate) use self::export::{TraceExport, check};
