//! Sets up the log, which a thread of its own writes to standard error.
//!
//! No prompt, key or other text from a client may be written to the log.

use std::{
    fmt::Debug,
    io::{self, BufWriter, IsTerminal, Write},
    sync::OnceLock,
    thread,
    time::Duration,
};

use tracing::{
    field::{Field, Visit},
    level_filters::LevelFilter,
};
use tracing_appender::non_blocking::{ErrorCounter, NonBlockingBuilder, WorkerGuard};
use tracing_subscriber::{
    Registry,
    field::{MakeExt, VisitOutput},
    filter::Targets,
    fmt,
    fmt::format::{DefaultVisitor, Writer, debug_fn},
    prelude::*,
    reload,
};

use crate::config::{LogFormat, LogLevel, Telemetry};

/// Targets whose lines are written whatever the level.
pub(crate) const ACCESS: &str = "access";
pub(crate) const FLAGS: &str = "flags";

/// Lines that wait for a slow reader. Past this many they are dropped, so that no shard waits.
const MAX_WAITING: usize = 8192;
/// Waiting lines leave together. A pipe keeps a write of this size whole, even while two processes share it.
const MAX_WRITE: usize = 4096;
const PAUSE: Duration = Duration::from_millis(2);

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
        .finish(Paced(BufWriter::with_capacity(MAX_WRITE, io::stderr())));
    DROPPED.get_or_init(|| writer.error_counter());
    let lines = fmt::layer().with_writer(writer).log_internal_errors(false);
    let lines = match flags.log_format {
        LogFormat::Text => lines
            .with_ansi(io::stderr().is_terminal())
            .fmt_fields(debug_fn(write_field).delimited(" "))
            .boxed(),
        LogFormat::Json => lines.json().flatten_event(true).boxed(),
    };
    tracing_subscriber::registry().with(ours).with(lines).init();
    guard
}

/// The library would style each field even with colours off, which is a third of an access line's cost.
fn write_field(line: &mut Writer<'_>, field: &Field, value: &dyn Debug) -> std::fmt::Result {
    if field.name() != "message" {
        return write!(line, "{}={value:?}", field.name());
    }
    // It escapes the control characters in a message.
    let mut visitor = DefaultVisitor::new(line.by_ref(), true);
    visitor.record_debug(field, value);
    visitor.finish()
}

/// Pauses after each batch of lines, so that a busy shard need not wake the log's thread for every line.
struct Paced<W>(W);

impl<W: Write> Write for Paced<W> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0.write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        self.0.flush().map(|()| thread::sleep(PAUSE))
    }
}

pub(crate) fn dropped_lines() -> u64 {
    DROPPED
        .get()
        .map_or(0, |dropped| dropped.dropped_lines() as u64)
}
