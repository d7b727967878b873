//! Runs the two legs of an attempt, and frees the blocks that they leave behind.

mod blocks;
pub(crate) mod cleanup;
mod hold;
mod leg_state;
mod legs;
mod notify;
mod prefill_leg;

pub(crate) use self::{
    cleanup::export_cleanup_zeros,
    legs::{Attempt, Transfer},
};
