//! Keys, limits and tenants.

mod access;
mod billing;
mod fairness;
mod invoices;
mod leaks;
mod limits;
mod queue;
mod scheduler;
pub mod tenants;
mod token_counts;
