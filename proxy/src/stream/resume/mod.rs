//! The stage that lets a stream go on from another worker, when its own breaks off or is being evacuated.
//!
//! The stream's leg asks for token ids, and `transcript.rs` notes them as the events pass. To resume,
//! `successor.rs` has `cut.rs` choose how many of them to keep, and starts a generation with those after
//! the prompt. `new_leg.rs` checks the start of its answer, and `stage.rs` puts it in the old one's place.

mod cut;
mod detokenize;
mod fitness;
mod new_leg;
mod pattern;
mod stage;
mod successor;
#[cfg(test)]
mod tests;
mod transcript;

pub(crate) use self::stage::Resuming;
pub(super) use self::{cut::ends_with_start_of, fitness::note_ignored_ids, transcript::Transcript};
