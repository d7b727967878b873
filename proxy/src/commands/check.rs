//! `--check` reads every file that a start would, and changes nothing.

use std::{
    io::{self, Write},
    process::ExitCode,
};

use anyhow::Result;

use crate::{
    cluster::{hints::PeerKey, state_file},
    config::Config,
    observe::export::traces,
    scheduler::Tenants,
    server::Credentials,
};

pub(crate) fn run(config: &Config, warnings: &[String]) -> Result<ExitCode> {
    Credentials::read(config)?;
    Tenants::read(config)?;
    config
        .peers
        .key_file
        .as_deref()
        .map(PeerKey::read)
        .transpose()?;
    traces::check(&config.telemetry)?;
    let of_state = config
        .files
        .state_file
        .as_deref()
        .and_then(state_file::problem_with);
    for warning in warnings.iter().chain(&of_state) {
        writeln!(io::stderr(), "warning: {warning}")?;
    }
    writeln!(io::stdout(), "the configuration is valid")?;
    Ok(ExitCode::SUCCESS)
}
