//! The immutable view of the fleet that shards read without a lock.

pub(crate) mod contents;
mod describe;
mod eligible;
mod hash_ring;
mod pending;
pub(crate) mod publisher;
pub(crate) mod slot;
pub(crate) mod slots_by_hash;
pub(crate) mod view;

pub(crate) use self::{
    contents::Snapshot,
    eligible::{EligibleSlots, GroupSlots},
    pending::PendingChanges,
    publisher::{Snapshots, publish_snapshots, rebuild},
    slot::{Slot, SlotSet},
    slots_by_hash::SlotsByHash,
    view::{StaleMark, USUAL_HOLD, WorkerView},
};
