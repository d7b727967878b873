//! One worker: what it is, what it can do and what changes while it runs.

mod capabilities;
mod evacuation;
mod handle;
pub(crate) mod id;
mod launch;
pub(crate) mod spec;
pub(crate) mod state;

pub(crate) use self::{
    capabilities::Capabilities,
    handle::Worker,
    id::WorkerId,
    launch::{Launch, PriorityOrder},
    spec::{MoriioMode, MoriioSpec, NodeSpan, WorkerSpec},
    state::{
        AdminState, CacheConfig, Origin, OwnedRanks, Reporter, Silence, Trial, WarmUp, WorkerInfo,
    },
};
