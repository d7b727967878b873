//! `pdproxy sidecar`, with the test as llm-d's gateway.

mod failures;
mod flags;
mod guard;
pub mod pod;
mod ranks;
mod serving;
mod tls;
