//! `pdproxy completions` prints the script with which a shell completes flags and subcommands.

use std::{
    io::{self, Write},
    process::ExitCode,
};

use anyhow::Result;
use clap::{Command, Parser};
use clap_complete::Shell;

/// Print a shell's completion script.
#[derive(Parser)]
#[command(name = "pdproxy completions")]
pub(crate) struct Options {
    /// The shell that will read the script
    #[arg(value_name = "SHELL")]
    shell: Shell,
}

pub(crate) fn run(options: &Options, mut program: Command) -> Result<ExitCode> {
    // The generator panics if a write fails, so it is not given the pipe.
    let mut script = Vec::new();
    clap_complete::generate(options.shell, &mut program, "pdproxy", &mut script);
    io::stdout().write_all(&script)?;
    Ok(ExitCode::SUCCESS)
}
