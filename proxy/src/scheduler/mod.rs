//! The one place where a request waits, and the limits that it waits for.
//!
//! `waits.rs` has each thing that can be waited for. All of them use `queue.rs`, where `order.rs` says who
//! is next. A limit that refuses rather than waits is a file beside these, like `rate.rs` and `memory.rs`.

mod bucket;
pub(crate) mod memory;
mod order;
mod queue;
mod rate;
mod retry_budget;
mod tenants;
#[cfg(test)]
mod tests;
mod waits;

pub(crate) use self::{
    memory::{Charge, Unfreed},
    order::LaneReport,
    queue::Place,
    retry_budget::RetryBudget,
    tenants::{
        CountedBy, Directory, OpenRequest, PeerRequests, SpentTotals, Tenant, TenantReport,
        Tenants, Tokens,
    },
    waits::Scheduler,
};
