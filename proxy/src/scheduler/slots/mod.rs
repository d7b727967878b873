//! Decides when a request goes to the workers, and to which. `docs/internals/scheduler.md` gives the rules.
//!
//! One request goes through `turn.rs`, `candidate.rs` and `wait.rs`. `look.rs` and `pass.rs` choose among all
//! that wait, by the rules in `prefill_room.rs`, `working_set.rs`, `follow_up.rs` and `fetch.rs`.

mod candidate;
mod fetch;
mod follow_up;
mod job;
mod look;
mod pass;
mod prefill_room;
mod survey;
mod turn;
mod wait;
mod working_set;

pub(crate) use self::{
    job::{Targets, Ticket},
    survey::{Survey, WaitReason},
    turn::{Queued, SlotScheduler},
    working_set::working_set_of,
};
