//! What the binary does besides serving.

pub(crate) mod doctor;
pub(crate) mod probe;
pub(crate) mod status;
pub(crate) mod worker_config;
