//! Keys, limits and tenants.

mod access;
mod leaks;
mod limits;
mod queue;
pub mod tenants;
mod token_counts;
