//! Which workers can transfer KV to each other.

pub(crate) mod fetching;
mod fingerprint;
mod grouping;
pub(crate) mod groups;
mod kv_format;
mod partners;
pub(crate) mod ports;
pub(crate) mod rivals;
mod rule;
pub(crate) mod stale_pairs;

pub(crate) use self::{
    fingerprint::{Rendering, Weights, tp_size_in},
    grouping::GroupMemory,
    groups::{Group, GroupKey},
    kv_format::{Difference, KvFormat},
    partners::Partners,
    ports::PortReport,
    rule::Obstacle,
};
