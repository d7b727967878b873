//! Lets a stream go on from another worker, when its own breaks off or is being evacuated.
//!
//! The stream's leg asks for token ids, and `transcript.rs` notes them as the events pass. To resume,
//! `cut.rs` chooses how many of them to keep, and a new exchange sends them after the prompt.
//! `new_leg.rs` checks the start of its answer. `stream.rs` ties these steps together.

mod cut;
mod detokenize;
mod fitness;
mod new_leg;
mod stream;
#[cfg(test)]
mod tests;
mod transcript;

pub(crate) use self::stream::if_possible;
