//! TODO

pub(crate) mod queueing;
