//! Recorded and seeded traffic, and clients that play it. The virtual fleet and the scheduling benchmark share it.

mod clients;
pub(crate) mod mooncake;
mod options;
mod prompt;
pub mod seeded;
mod weka;

pub use self::{
    clients::{Outcome, Served, Traffic, Turn},
    options::Options,
    prompt::Prompt,
};
