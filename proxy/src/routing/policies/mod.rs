//! One file for each policy, and what they have in common.

pub(crate) mod backlog;
mod bounded;
pub(crate) mod cache_aware;
mod candidates;
pub(crate) mod consistent_hash;
pub(crate) mod least_loaded;
pub(crate) mod lockstep;
pub(crate) mod power_of_two;
pub(crate) mod random;
pub(crate) mod rendezvous_hash;
pub(crate) mod round_robin;
mod sample;
#[cfg(test)]
mod tests;

pub(crate) use self::{
    candidates::Candidates,
    rendezvous_hash::{tie_break, weighted_score},
    sample::listed_slots,
};
