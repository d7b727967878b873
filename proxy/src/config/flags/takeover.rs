//! These flags let a new process replace a running proxy without dropping its streams.

use std::time::Duration;

use clap::Args;

use crate::config::values::seconds_within;

/// The process that is being replaced waits 30 s for its successor, which also needs time to start.
fn wait_seconds(text: &str) -> Result<Duration, String> {
    seconds_within(text, 0.0..=20.0)
}

#[derive(Clone, Debug, Args)]
pub(crate) struct Takeover {
    /// Replace the pdproxy that holds these ports, or simply start if there is none
    #[arg(id = "takeover", long)]
    pub enabled: bool,
    /// Longest time, up to 20, for this process to become ready when it replaces a ready one; it then exits, and with 0 it takes over even if it is not ready
    #[arg(id = "takeover-wait-secs", long, value_name = "SECS", default_value = "15", value_parser = wait_seconds)]
    pub wait: Duration,
    /// After being replaced, wait for SIGTERM instead of exiting, so that a supervisor does not restart this process
    #[arg(id = "linger", long)]
    pub linger: bool,
    /// A name, such as the pod's UID, by which `pdproxy probe` tells this process from another on the same ports
    #[arg(long, value_name = "NAME")]
    pub instance: Option<String>,
}
