//! pdproxy, the node-level data plane for disaggregated vLLM.
//!
//! This crate is a program. `docs/architecture.md` shows how a request moves through its modules.
#![cfg_attr(not(any(test, fuzzing)), deny(clippy::unwrap_used, clippy::panic))]

#[cfg(feature = "benchmarks")]
#[doc(hidden)]
pub mod benchmarks;
mod body;
mod cli;
mod commands;
mod config;
mod connector;
mod control;
mod crypto;
mod discovery;
mod endpoint;
mod error;
mod exchange;
mod fleet;
#[cfg(fuzzing)]
pub mod fuzz;
mod hash;
mod kernel;
mod kv_events;
mod listen;
mod mutex;
mod networks;
mod peers;
#[cfg(any(test, fuzzing))]
mod pieces;
mod planner;
mod policy;
mod queue;
mod respond;
mod role;
mod runtime;
mod server;
mod sidecar;
mod startup;
mod supervisor;
mod telemetry;
mod tenants;
#[cfg(test)]
mod testing;
mod timer;
mod upstream;
mod zmtp;

#[doc(hidden)]
pub use self::cli::main;
#[cfg(test)]
use self::testing::seeded;
use self::{crypto::crypto_provider, mutex::lock};
