//! Decides what goes on each leg, for each of vLLM's KV connectors.
//!
//! Connectors do no I/O. They take slots and return text, so all of them share one flow, with the
//! same retries, deadlines and clean-up.

mod ids;
mod interface;
mod mooncake;
mod moriio;
mod nixl;
mod notify;
mod params;

pub(crate) use self::{
    ids::{AttemptId, WorkerMark},
    interface::{Connector, Delivery, Order, Pair},
    mooncake::{bootstrap_port, read_bootstrap},
    notify::NotifyMessage,
    params::PrefillParams,
};
use crate::config::ConnectorName;

pub(crate) fn named(name: ConnectorName) -> &'static dyn Connector {
    match name {
        ConnectorName::Nixl => &nixl::Nixl,
        ConnectorName::Mooncake => &mooncake::Mooncake,
        ConnectorName::Moriio => &moriio::Moriio,
    }
}
