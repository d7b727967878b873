//! `pdproxy man-pages` writes the man pages, from the same definitions as `--help`.

use std::{fs, path::PathBuf, process::ExitCode};

use anyhow::{Context, Result};
use clap::{Command, Parser, ValueHint};

/// Write a man page for the proxy, and one for each subcommand.
#[derive(Parser)]
#[command(name = "pdproxy man-pages")]
pub(crate) struct Options {
    /// Where to write them, such as ~/.local/share/man/man1
    #[arg(value_name = "FOLDER", value_hint = ValueHint::DirPath)]
    folder: PathBuf,
}

pub(crate) fn run(Options { folder }: &Options, program: Command) -> Result<ExitCode> {
    fs::create_dir_all(folder)
        .and_then(|()| clap_mangen::generate_to(program, folder))
        .with_context(|| format!("cannot write to {}", folder.display()))?;
    Ok(ExitCode::SUCCESS)
}
