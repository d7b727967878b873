//! Sets up the log, which a thread of its own writes to standard error.
//!
//! No prompt, key or other text from a client may be written to the log.

use std::{
    io::{self, BufWriter, IsTerminal},
    sync::OnceLock,
};

use tracing::level_filters::LevelFilter;
use tracing_appender::non_blocking::{ErrorCounter, NonBlockingBuilder, WorkerGuard};
use tracing_subscriber::{Registry, filter::Targets, fmt, prelude::*, reload};

use crate::config::{LogFormat, LogLevel, Telemetry};

/// Targets whose lines are written whatever the level.
pub(crate) const ACCESS: &str = "access";
pub(crate) const FLAGS: &str = "flags";

/// Lines that wait for a slow reader. Past this many they are dropped, so that no shard waits.
const MAX_WAITING: usize = 8192;
/// Waiting lines leave together. A pipe keeps a write of this size whole, even while two processes share it.
const MAX_WRITE: usize = 4096;

static FILTER: OnceLock<reload::Handle<Targets, Registry>> = OnceLock::new();
static DROPPED: OnceLock<ErrorCounter> = OnceLock::new();

fn filter(level: LogLevel) -> Targets {
    let level = match level {
        LogLevel::Debug => LevelFilter::DEBUG,
        LogLevel::Info => LevelFilter::INFO,
        LogLevel::Warning => LevelFilter::WARN,
        LogLevel::Error | LogLevel::Critical => LevelFilter::ERROR,
    };
    // `programs` is the eBPF code. Libraries stay silent: their lines quote what peers sent.
    Targets::new().with_targets([
        ("pdproxy", level),
        ("programs", level),
        (ACCESS, LevelFilter::INFO),
        (FLAGS, LevelFilter::WARN),
    ])
}

pub(crate) fn set_level(level: LogLevel) {
    let _ = FILTER.get().map(|handle| handle.reload(filter(level)));
}

/// Dropping the guard waits up to a second for the last lines to be written.
pub(crate) fn init(flags: &Telemetry) -> WorkerGuard {
    let (ours, handle) = reload::Layer::new(filter(flags.log_level));
    FILTER.get_or_init(|| handle);
    let (writer, guard) = NonBlockingBuilder::default()
        .buffered_lines_limit(MAX_WAITING)
        .thread_name("log")
        .finish(BufWriter::with_capacity(MAX_WRITE, io::stderr()));
    DROPPED.get_or_init(|| writer.error_counter());
    let lines = fmt::layer().with_writer(writer).log_internal_errors(false);
    let lines = match flags.log_format {
        LogFormat::Text => lines.with_ansi(io::stderr().is_terminal()).boxed(),
        LogFormat::Json => lines.json().flatten_event(true).boxed(),
    };
    tracing_subscriber::registry().with(ours).with(lines).init();
    guard
}

pub(crate) fn dropped_lines() -> u64 {
    DROPPED
        .get()
        .map_or(0, |dropped| dropped.dropped_lines() as u64)
}
