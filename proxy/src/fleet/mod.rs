//! Keeps track of the workers: which exist, how healthy and busy they are, and which can transfer KV
//! to each other.
//!
//! [`Fleet`] holds the workers. After each change the control thread builds an immutable
//! [`Snapshot`] of them, which shards read without a lock.

mod abandonment;
mod adapters;
mod by_model;
mod capabilities;
mod describe;
mod drains;
mod edits;
mod eligible;
mod evacuation;
#[cfg(any(test, feature = "benchmarks"))]
mod example;
mod failed_pairs;
mod fingerprint;
mod grouping;
pub(crate) mod groups;
mod hash_ring;
mod health;
mod kv_format;
mod load;
mod member;
mod membership;
mod model_check;
mod models;
mod named;
mod pairing;
mod partners;
mod pending;
mod ports;
mod prefix_cache;
mod progress;
mod publisher;
mod record;
mod registry;
mod remote;
mod reported;
mod reservation;
mod restarts;
mod rivals;
mod settings;
mod slot;
mod slots_by_hash;
mod snapshot;
mod spec;
mod speed;
pub(crate) mod stale_pairs;
mod starts;
mod trial;
mod trial_results;
mod warm_up;
mod worker;
mod worker_id;
mod worker_state;

pub(crate) use self::{
    capabilities::{Capabilities, NEEDS_BASELINE},
    eligible::{EligibleSlots, GroupSlots},
    fingerprint::{Rendering, Weights, tp_size_in},
    health::HealthStatus,
    kv_format::{Difference, KvFormat},
    load::{LegCounts, Load, LoadReport, PeerLoad},
    member::{Member, USUAL_HOLD},
    membership::Refusal,
    models::Models,
    prefix_cache::PrefixCache,
    progress::Now,
    record::FleetRecord,
    registry::Fleet,
    remote::{RemoteUpdate, WorkerReport},
    reported::{HeldPrefix, Reported, Tier},
    reservation::{Cost, Reservation},
    settings::{DrainEnd, Edit, GroupWeights, MAX_EDIT, Setting},
    slot::{Slot, SlotSet},
    slots_by_hash::SlotsByHash,
    snapshot::Snapshot,
    spec::{Mode, MoriioSpec, Span, WorkerSpec},
    starts::{ProcessReading, Start},
    worker::Worker,
    worker_id::WorkerId,
    worker_state::{AdminState, CacheConfig, Origin, OwnedRanks, WorkerInfo},
};
