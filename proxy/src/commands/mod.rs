//! The subcommands, which inspect a node or a running proxy, or print workers' settings.

pub(crate) mod doctor;
mod port_ranges;
pub(crate) mod probe;
pub(crate) mod status;
pub(crate) mod worker_config;
