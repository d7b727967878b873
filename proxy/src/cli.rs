//! Reads the command line, and runs a subcommand or the proxy.

use std::process::ExitCode;

use clap::Parser;

use crate::{commands, config::Config, startup};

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
        Some("drain") => commands::drain::run(&Parser::parse_from(from_subcommand())),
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
