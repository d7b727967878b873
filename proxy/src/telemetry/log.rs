//! The log, on standard error. No prompt, key or other client text may be written to it.

use std::io::{self, IsTerminal};

use tracing::level_filters::LevelFilter;
use tracing_subscriber::{filter::Targets, fmt, prelude::*};

use crate::config::LogLevel;

pub(crate) const ACCESS: &str = "access";

pub(crate) fn init(level: LogLevel) {
    let level = match level {
        LogLevel::Debug => LevelFilter::DEBUG,
        LogLevel::Info => LevelFilter::INFO,
        LogLevel::Warning => LevelFilter::WARN,
        LogLevel::Error | LogLevel::Critical => LevelFilter::ERROR,
    };
    // `programs` is the eBPF code. Libraries stay silent: their lines quote what peers sent.
    let ours = Targets::new()
        .with_target("pdproxy", level)
        .with_target("programs", level)
        .with_target(ACCESS, LevelFilter::INFO);
    let lines = fmt::layer()
        .with_writer(io::stderr)
        .with_ansi(io::stderr().is_terminal())
        .log_internal_errors(false);
    tracing_subscriber::registry().with(lines).with(ours).init();
}
