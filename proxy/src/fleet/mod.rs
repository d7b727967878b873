//! Keeps track of the workers: which exist, how healthy and busy they are, and which can transfer KV
//! to each other.
//!
//! [`Fleet`] holds the workers. After each change the control thread builds an immutable
//! [`Snapshot`] of them, which shards read without a lock.

mod example;
pub(crate) mod health;
pub(crate) mod load;
mod models;
pub(crate) mod pairing;
pub(crate) mod parts;
pub(crate) mod registry;
pub(crate) mod snapshot;
pub(crate) mod worker;

pub(crate) use self::{
    health::{Health, HealthStatus, Known, ProcessReading},
    load::{
        CONTEXT_PER_UNIT, CacheUse, Cost, Demand, HeldPrefix, Load, LoadReport, Now, PeerLoad,
        PeriodRecords, PrefixCache, Reported, Reservation, Sequences, Tier, WORK_PER_LEG,
        compare_speeds, continue_warm_ups, find_sequence_limits, record_load_reports,
    },
    models::Models,
    pairing::{Difference, GroupKey, Rendering, Weights, tp_size_in},
    parts::Fleet,
    registry::{EditRefusal, PodGroup, PodNode, Registry, Table, may_stop},
    snapshot::{
        EligibleSlots, GroupSlots, PendingChanges, Slot, SlotSet, SlotsByHash, Snapshot,
        USUAL_HOLD, WorkerView, publish_snapshots, rebuild,
    },
    worker::{
        AdminState, CacheConfig, Capabilities, Launch, MoriioMode, MoriioSpec, NodeSpan, Origin,
        OwnedRanks, PriorityOrder, Reporter, Worker, WorkerId, WorkerInfo, WorkerSpec,
    },
};
