//! One [`Generation`] for each prompt or resumed leg: its attempts, their retries and their clean-up.
//!
//! Start with `attempts.rs`. It calls `transfer/legs.rs` to run two legs, and `answer.rs` to read the result.

pub(crate) mod answer;
mod attempts;
mod blame;
mod failure;
mod leg;
mod redact;
mod relayed;
mod retry;
mod stale_models;
mod transfer;

pub(crate) use self::{
    answer::{Answer, AnswerBody},
    attempts::Exchange,
    leg::{LegSender, MAX_FAN_OUT, TimeLimit},
    relayed::RelayedBody,
    retry::{Retries, RetryBudget},
    transfer::export_cleanup_zeros,
};
