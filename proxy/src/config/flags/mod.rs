//! The flags, in groups. Their comments are the help, and the page of flags.

mod access;
mod engine;
mod failures;
mod files;
mod kubernetes;
mod kv_events;
mod limits;
mod peers;
mod routing;
mod serving;
mod takeover;
mod telemetry;
mod tenancy;
mod workers;
mod xdp;

pub(crate) use self::{
    access::{Access, Key, Keys},
    engine::EngineName,
    failures::{Breaker, Deadlines, HealthChecks, RetryFlags},
    files::Files,
    kubernetes::Kubernetes,
    kv_events::{EventSource, ZmqAddress},
    limits::Limits,
    peers::{MAX_PEERS, Peers},
    routing::{PolicyName, Routing},
    serving::{EbpfMode, MAX_EXTRA_ADDRESSES, Serving},
    takeover::Takeover,
    telemetry::{LogFormat, LogLevel, Telemetry},
    tenancy::Tenancy,
    workers::{ConnectorName, NamedWorker, Nodes, Workers, WriteOrder},
    xdp::Xdp,
};
