//! Declares the flags for logs, metrics and traces.

use clap::{Args, ValueEnum};
use hyper::Uri;

use crate::config::values::fraction;

#[derive(Clone, Debug, Args)]
pub(crate) struct Telemetry {
    /// Least severe level that is logged
    #[arg(long, value_name = "LEVEL", default_value = "info", ignore_case = true)]
    pub log_level: LogLevel,
    /// How log lines are written
    #[arg(
        long,
        value_name = "FORMAT",
        default_value = "text",
        ignore_case = true
    )]
    pub log_format: LogFormat,
    /// Log one line for each request, whatever the level
    #[arg(long)]
    pub access_log: bool,
    /// Export no series for other daemons' workers, which in a large fleet are too many
    #[arg(long)]
    pub own_worker_metrics: bool,
    /// Export a span for each request, with one child for each leg
    #[arg(long)]
    pub enable_trace: bool,
    /// The OTLP collector: HOST:PORT for gRPC, or a URL with a path or port 4318 for HTTP. Use an
    /// https URL for TLS. The default is what the OTEL_EXPORTER_OTLP_* variables say, or
    /// localhost:4317
    #[arg(long, value_name = "ADDRESS", value_parser = collector)]
    pub otlp_traces_endpoint: Option<Uri>,
    /// Share of the requests without a traceparent header that are traced, from 0 to 1. The default
    /// is what OTEL_TRACES_SAMPLER says, or all of them
    #[arg(long, value_name = "RATIO", value_parser = fraction)]
    pub otel_sampling_ratio: Option<f64>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub(crate) enum LogLevel {
    Debug,
    Info,
    #[value(alias = "warn")]
    Warning,
    Error,
    Critical,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub(crate) enum LogFormat {
    Text,
    Json,
}

/// Returns an `http` or `https` URL. Its path is `/` for gRPC, and anything else for HTTP.
fn collector(text: &str) -> Result<Uri, &'static str> {
    const EXPECTED: &str = "expected HOST:PORT, or a URL such as http://HOST:4318/v1/traces";
    let parse = |url: String| url.parse::<Uri>().map_err(|_| EXPECTED);
    let (scheme, rest) = text.split_once("://").unwrap_or(("grpc", text));
    let url = match scheme {
        "grpc" | "http" => parse(format!("http://{rest}"))?,
        "https" => parse(text.to_owned())?,
        _ => return Err(EXPECTED),
    };
    match (scheme, url.port_u16(), url.path()) {
        ("grpc" | "http", None, _) => Err(EXPECTED),
        ("http" | "https", Some(4318), "/") => {
            parse(format!("{}/v1/traces", text.trim_end_matches('/')))
        }
        _ => Ok(url),
    }
}
