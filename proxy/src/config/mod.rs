//! This module parses the command line and the `PDPROXY_*` variables once, at start-up, and hands
//! them to the rest of the proxy as typed values.
//!
//! Each group of flags has a file. A field's doc comment is the flag's text in `--help` and in
//! `docs/flags.md`, so run `cargo xtask docs` after changing one.

mod access;
mod command_line;
mod compat;
mod compat_variables;
mod environment;
mod failures;
mod kubernetes;
mod kv_events;
mod limits;
mod peers;
pub(crate) mod pem;
#[cfg(test)]
mod reference;
mod routing;
mod serving;
pub(crate) mod sidecar;
mod takeover;
mod telemetry;
mod tenancy;
mod values;
mod version;
mod workers;
mod xdp;

pub(crate) use self::{
    access::{Key, Keys},
    command_line::Config,
    failures::{Breaker, Deadlines, HealthChecks, Retries},
    kv_events::{EventSource, ZmqAddress},
    limits::Limits,
    peers::MAX_PEERS,
    routing::{PolicyName, Routing},
    serving::{EbpfMode, MAX_EXTRA_ADDRESSES},
    telemetry::{LogFormat, LogLevel, Telemetry},
    tenancy::Tenancy,
    values::{ListenAddress, MAX_PARALLEL_SIZE, parallel_size, seconds},
    version::VllmVersion,
    workers::{ConnectorName, NamedWorker, Nodes, Workers, WriteOrder},
};
