//! Decides where a request goes next: to two workers or one, and to which.
//!
//! The planner does no I/O and never waits. It takes the request, a snapshot of the fleet and what
//! earlier attempts found, and returns a [`Plan`] for a generation to carry out. A first attempt
//! and a retry ask it the same question.

mod decide;
mod fetch;
mod groups;
mod plan;
mod reasons;
mod suited;
#[cfg(test)]
mod tests;
mod transfer;

pub(crate) use self::{
    decide::{Planner, decode_cost, needs_transfer, no_workers, single, too_old_for},
    fetch::{FetchAdvice, PrefixFetch},
    plan::{
        Advice, Chosen, History, Need, NextStep, Plan, PlanRequest, PlannedLeg, TextRequest,
        TransferPlan,
    },
    reasons::Offer,
    suited::{Suited, pool_name},
};
