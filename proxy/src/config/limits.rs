//! Flags that bound what clients and workers can make the proxy hold.

use std::time::Duration;

use clap::Args;

use super::values::{at_least_one, seconds};

#[derive(Clone, Debug, Args)]
pub(crate) struct Limits {
    /// Largest request body
    #[arg(long, value_name = "BYTES", default_value_t = 512 << 20)]
    pub max_payload_size: usize,
    /// Most memory held by all request bodies together
    #[arg(long, value_name = "BYTES", default_value_t = 2 << 30)]
    pub max_buffered_bytes: usize,
    /// Most requests served at once
    #[arg(long, value_name = "N", default_value = "32768", value_parser = at_least_one)]
    pub max_concurrent_requests: u32,
    /// Most requests that wait beyond those; 0 refuses them at once
    #[arg(long, value_name = "N", default_value_t = 100)]
    pub queue_size: u32,
    /// Longest wait in that queue
    #[arg(id = "queue-timeout-secs", long, value_name = "SECS", default_value = "60", value_parser = seconds)]
    pub queue_timeout: Duration,
    /// Most requests admitted each second [default: no limit]
    #[arg(long, value_name = "N", value_parser = at_least_one)]
    pub rate_limit_tokens_per_second: Option<u32>,
    /// Most workers known at once; twice as many registration connections may be open
    #[arg(long, value_name = "N", default_value = "4096", value_parser = at_least_one)]
    pub max_workers: u32,
}
