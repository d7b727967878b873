//! Holds requests back while the slots that suit them have enough to compute. Inside a worker's own
//! queue, nothing could reorder them.
//!
//! Requests for the same slots wait in one *pool*, which has a *lane* for each tenant. `pool.rs`
//! says who is next, counting the requests that wait at other daemons. `wait.rs` does the waiting.

mod limits;
mod memory;
mod order;
mod queue;
mod tenants;
#[cfg(test)]
mod tests;

pub(crate) use self::{
    limits::Admission,
    memory::{BufferBudget, Charge, Unfreed},
    order::LaneReport,
    queue::{Place, Queue},
    tenants::{
        CountedBy, Directory, OpenRequest, PeerRequests, Tenant, TenantReport, Tenants, Tokens,
    },
};
