//! One [`Generation`] for each prompt or resumed leg: its attempts, their retries and their clean-up.
//!
//! Start with `attempts.rs`. It calls `transfer/legs.rs` to run two legs, and `answer.rs` to read the result.

pub(crate) mod answer;
mod attempts;
pub(crate) mod blame;
mod failure;
mod leg;
mod mode;
mod pieces;
mod prefix;
mod record;
mod recovery;
mod redact;
mod relay;
pub(crate) mod retry;
mod stale_models;
mod transfer;

pub(crate) use self::{
    answer::{Answer, AnswerBody, UNCOUNTED_ANSWER},
    attempts::Generation,
    leg::{LegSender, MAX_FAN_OUT, TimeLimit},
    mode::{Mode, RouterMode},
    record::Record,
    relay::Relay,
    retry::{FailedAttempt, MAX_ARRIVALS, Retries},
    transfer::export_cleanup_zeros,
};
