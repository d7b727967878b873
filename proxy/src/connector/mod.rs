//! What the two legs of a transfer have in common, whichever engine runs them. The connectors themselves
//! are in the engines' folders.
//!
//! Connectors do no I/O. They take slots and return text, so all of them share one flow, with the
//! same retries, deadlines and clean-up.

pub(crate) mod ids;
mod interface;
mod notify;
mod params;

pub(crate) use self::{
    ids::{AttemptId, TenantMark, TransferId, WorkerMark},
    interface::{Connector, Delivery, Order, Pair},
    notify::NotifyMessage,
    params::{PrefillParams, to_json},
};
