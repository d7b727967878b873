//! The subcommands, which inspect a node or a running proxy, drain a worker, or print workers' settings.

pub(crate) mod doctor;
pub(crate) mod drain;
mod port_ranges;
pub(crate) mod probe;
pub(crate) mod status;
pub(crate) mod worker_config;
