//! pdproxy, the node-level data plane for disaggregated vLLM and SGLang.
//!
//! This crate is a program. `docs/internals/architecture.md` shows how a request moves through its modules.
#![cfg_attr(not(any(test, fuzzing)), deny(clippy::unwrap_used, clippy::panic))]

#[cfg(feature = "benchmarks")]
#[doc(hidden)]
pub mod benchmarks;
mod body;
mod cli;
mod cluster;
mod commands;
mod config;
mod connector;
mod discovery;
mod engine;
mod error;
mod fleet;
#[cfg(fuzzing)]
pub mod fuzz;
mod generation;
mod kernel;
mod listen;
mod net;
mod observe;
mod probe;
mod process;
#[doc(hidden)]
pub mod replay;
mod request;
mod respond;
mod role;
mod routing;
mod scheduler;
mod server;
mod sidecar;
mod stream;
mod upstream;
mod util;

#[doc(hidden)]
pub use self::cli::main;
