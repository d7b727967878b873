//! What flags add to a request's life. `chosen.rs` says which are on.

mod access_log;
mod bill;
pub(crate) mod chosen;
mod rate;
mod tenancy;
mod trace;

pub(crate) use self::{
    bill::Bill,
    chosen::{Feature, Serve},
};
