//! `pdproxy schema` prints what editors need to complete and check a configuration file.

use std::{
    io::{self, Write},
    process::ExitCode,
};

use anyhow::Result;
use clap::Parser;

use crate::config;

/// Print the JSON Schema of --config, for editors.
#[derive(Parser)]
#[command(name = "pdproxy schema")]
pub(crate) struct Options {}

pub(crate) fn run(_: &Options) -> Result<ExitCode> {
    writeln!(io::stdout(), "{:#}", config::schema())?;
    Ok(ExitCode::SUCCESS)
}
