//! Decides what goes on each leg, for each of vLLM's KV connectors.
//!
//! Connectors do no I/O. They take slots and return text, so all of them share one flow, with the
//! same retries, deadlines and clean-up.

pub(crate) mod ids;
mod interface;
mod mooncake;
mod moriio;
mod nixl;
mod nixl_or_read;
mod notify;
mod params;
mod sidecar_write;

pub(crate) use self::{
    ids::{AttemptId, TenantMark, WorkerMark},
    interface::{Connector, Delivery, Order, Pair},
    mooncake::{bootstrap_port, read_bootstrap},
    notify::NotifyMessage,
    params::PrefillParams,
};
use crate::config::{Config, ConnectorName};

pub(crate) fn of(config: &Config) -> &'static dyn Connector {
    match config.workers.kv_connector {
        ConnectorName::Nixl if config.sidecar.is_some() => &nixl_or_read::NixlOrRead,
        ConnectorName::Nixl => &nixl::Nixl,
        ConnectorName::Mooncake => &mooncake::Mooncake,
        ConnectorName::Moriio if config.sidecar.is_some() => &sidecar_write::SidecarWrite,
        ConnectorName::Moriio => &moriio::Moriio,
    }
}
