//! Keeps track of the workers: which exist, how healthy and busy they are, and which can transfer KV
//! to each other.
//!
//! [`Fleet`] holds the workers. After each change the control thread builds an immutable
//! [`Snapshot`] of them, which shards read without a lock.

#[cfg(any(test, feature = "benchmarks"))]
mod example;
mod health;
pub(crate) mod load;
mod models;
pub(crate) mod pairing;
pub(crate) mod registry;
pub(crate) mod snapshot;
pub(crate) mod worker;

pub(crate) use self::{
    health::{Health, HealthStatus, Known, ProcessReading},
    load::{
        Cost, HeldPrefix, Load, LoadReport, Now, PeerLoad, PrefixCache, Reported, Reservation, Tier,
    },
    models::Models,
    pairing::{Difference, GroupKey, Rendering, Weights, tp_size_in},
    registry::{EditRefusal, Fleet, Table},
    snapshot::{
        EligibleSlots, GroupSlots, Slot, SlotSet, SlotsByHash, Snapshot, USUAL_HOLD, WorkerView,
    },
    worker::{
        AdminState, CacheConfig, Capabilities, MoriioMode, MoriioSpec, NEEDS_BASELINE, NodeSpan,
        Origin, OwnedRanks, Reporter, Worker, WorkerId, WorkerInfo, WorkerSpec,
    },
};
