//! Flags for logs, metrics and traces.

use clap::{Args, ValueEnum};
use hyper::Uri;

#[derive(Clone, Debug, Args)]
pub(crate) struct Telemetry {
    /// Least severe level that is logged
    #[arg(long, value_name = "LEVEL", default_value = "info", ignore_case = true)]
    pub log_level: LogLevel,
    /// How log lines are written
    #[arg(long, value_name = "FORMAT", default_value = "text")]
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
    /// The OTLP collector: HOST:PORT for gRPC, or a URL with a path for HTTP
    #[arg(long, value_name = "ADDRESS", default_value = "localhost:4317", value_parser = collector)]
    pub otlp_traces_endpoint: Uri,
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

fn collector(text: &str) -> Result<Uri, &'static str> {
    let rest = match text.split_once("://") {
        None => text,
        Some(("http" | "grpc", rest)) => rest,
        Some(_) => {
            return Err("traces are sent without TLS: name a collector on this node or network");
        }
    };
    let uri = format!("http://{rest}")
        .parse::<Uri>()
        .ok()
        .filter(|uri| uri.port_u16().is_some());
    uri.ok_or("expected HOST:PORT, or a URL such as http://HOST:4318/v1/traces")
}
