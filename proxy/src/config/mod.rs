//! This module parses the command line, the `PDPROXY_*` variables and `--config`, and hands
//! them to the rest of the proxy as typed values.
//!
//! Each group of flags has a file. A field's doc comment is the flag's text in `--help` and in
//! `docs/reference/flags.md`, so run `cargo xtask docs` after changing one.

pub(crate) mod command_line;
mod compat;
mod compat_variables;
pub(crate) mod environment;
mod file;
mod flags;
pub(crate) mod pem;
mod print;
#[cfg(test)]
mod reference;
mod reload;
mod schema;
pub(crate) mod sidecar;
mod sources;
mod stated;
pub(crate) mod values;
mod version;

pub(crate) use self::{
    command_line::Config,
    flags::{
        Breaker, ConnectorName, Deadlines, EbpfMode, EngineName, EventSource, HealthChecks, Key,
        Keys, LogFormat, LogLevel, MAX_EXTRA_ADDRESSES, MAX_PEERS, NamedWorker, Nodes, PolicyName,
        RetryFlags, Routing, Telemetry, Workers, WriteOrder, ZmqAddress,
    },
    pem::Authorities,
    reload::Reloaded,
    schema::schema,
    sidecar::{Instance, PoolGroup, PoolName, SidecarSettings, WriteSettings},
    sources::Sources,
    stated::Stated,
    values::{ListenAddress, MAX_PARALLEL_SIZE, parallel_size, port, seconds},
    version::VllmVersion,
};
