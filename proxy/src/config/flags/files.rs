//! These flags name the files that hold the proxy's configuration and its state.

use std::path::PathBuf;

use clap::Args;

#[derive(Debug, Args)]
pub(crate) struct Files {
    /// TOML file whose keys are the names of these flags; it is read again when it changes
    #[arg(long, value_name = "PATH")]
    pub config: Option<PathBuf>,
    /// Check the flags, the configuration, the tenants, the keys and the certificates, and start nothing
    #[arg(long)]
    pub check: bool,
    /// Print each flag's value and where it came from, without secrets, and start nothing
    #[arg(long, conflicts_with = "check")]
    pub print_config: bool,
    /// File in which drains, groups, weights, added workers and workers' restarts outlast this process
    #[arg(long, value_name = "PATH")]
    pub state_file: Option<PathBuf>,
}
