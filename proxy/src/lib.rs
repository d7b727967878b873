//! pdproxy, the node-level data plane for disaggregated vLLM.
//!
//! This crate is a program. `docs/architecture.md` shows how a request moves through its modules.
#![cfg_attr(not(any(test, fuzzing)), deny(clippy::unwrap_used, clippy::panic))]

#[cfg(feature = "benchmarks")]
#[doc(hidden)]
pub mod benchmarks;
mod body;
mod commands;
mod config;
mod connector;
mod control;
mod discovery;
mod endpoint;
mod error;
mod exchange;
mod fleet;
#[cfg(fuzzing)]
pub mod fuzz;
mod hash;
mod kernel;
mod listen;
mod planner;
mod policy;
mod respond;
mod role;
mod runtime;
mod server;
mod startup;
mod telemetry;
mod timer;
mod upstream;

use std::{
    process::ExitCode,
    sync::{Mutex, MutexGuard, PoisonError},
};

use clap::Parser;

use crate::config::Config;

/// The binary's entry point. It is not an API.
#[doc(hidden)]
pub fn main() -> ExitCode {
    let from_subcommand = || std::env::args_os().skip(1);
    let result = match from_subcommand()
        .next()
        .as_ref()
        .and_then(|word| word.to_str())
    {
        Some("doctor") => Config::load(from_subcommand().collect())
            .map(|(config, _)| commands::doctor::run(&config)),
        Some("probe") => Ok(commands::probe::run(&Parser::parse_from(from_subcommand()))),
        Some("status") => commands::status::run(&Parser::parse_from(from_subcommand())),
        Some("worker-config") => {
            commands::worker_config::run(&Parser::parse_from(from_subcommand()))
        }
        _ => Config::load(std::env::args_os().collect())
            .and_then(|(config, warnings)| startup::run(config, &warnings)),
    };
    result.unwrap_or_else(|error| {
        eprintln!("error: {error:#}");
        ExitCode::FAILURE
    })
}

/// No lock guards data that a panic could leave half changed, so one panic need not spread.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

#[expect(
    deprecated,
    reason = "ring lacks post-quantum key exchange, but builds in seconds with any C compiler"
)]
fn crypto_provider() -> std::sync::Arc<rustls::crypto::CryptoProvider> {
    rustls::crypto::ring::default_provider().into()
}

/// Property tests try the same cases on every run.
#[cfg(test)]
fn seeded(cases: u32) -> proptest::test_runner::Config {
    proptest::test_runner::Config {
        cases,
        rng_seed: proptest::test_runner::RngSeed::Fixed(1),
        failure_persistence: None,
        ..Default::default()
    }
}
