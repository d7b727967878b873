//! `pdproxy undrain` ends a drain at every daemon.

use std::{
    io::{self, Write},
    process::ExitCode,
};

use anyhow::Result;
use clap::Parser;

use super::admin;

/// Have every daemon send requests to a drained worker again.
#[derive(Parser)]
#[command(name = "pdproxy undrain")]
pub(crate) struct Options {
    /// The worker's URL, or its HOST:PORT
    #[arg(value_name = "WORKER")]
    worker: String,
    #[command(flatten)]
    admin: admin::Flags,
}

pub(crate) fn run(Options { worker, admin }: &Options) -> Result<ExitCode> {
    admin
        .client()?
        .call("POST", &admin::worker_route(worker, "undrain"), "")?;
    // A hook's output may be closed, which is no failure.
    let _ = writeln!(io::stdout(), "{worker} is undrained");
    Ok(ExitCode::SUCCESS)
}
