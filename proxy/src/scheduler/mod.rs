//! The one place where a request waits, and the limits that it waits for.
//!
//! `slots/` decides when a request goes to the workers, and `waits.rs` has the other things that can be waited
//! for. All of them use `queue.rs`, where `order.rs` says who is next. A limit that refuses rather than waits is a
//! file beside these, like `rate.rs` and `memory.rs`.

mod bucket;
pub(crate) mod memory;
mod order;
mod peers;
mod queue;
mod rate;
mod retry_budget;
mod slots;
mod tenants;
#[cfg(test)]
mod tests;
mod waits;

pub(crate) use self::{
    memory::{Charge, Unfreed},
    peers::{ClaimReport, LaneReport, MAX_CLAIMS},
    retry_budget::RetryBudget,
    slots::{Queued, SlotScheduler, Survey, Targets, Ticket, WaitReason, working_set_of},
    tenants::{
        Account, CountedBy, Directory, OpenRequest, PeerRequests, SpentTotals, Tenant,
        TenantReport, Tenants, Tokens,
    },
    waits::Scheduler,
};
