//! Which workers serve which model or adapter.

pub(crate) mod adapters;
mod by_model;
mod check;
mod list;

pub(crate) use self::{
    adapters::PartialAdapters, by_model::SlotsByModel, check::ModelChecks, list::Models,
};
