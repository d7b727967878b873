//! These flags limit how much memory and how many requests and workers the proxy takes on.

use std::time::Duration;

use clap::Args;

use crate::config::{
    seconds,
    values::{at_least_one, size_from},
};

#[derive(Clone, Debug, Args)]
pub(crate) struct Limits {
    /// Maximum size of a request body
    #[arg(long, value_name = "BYTES", default_value_t = 512 << 20, value_parser = |text: &str| size_from::<usize>(1, text))]
    pub max_payload_size: usize,
    /// Maximum memory for all request bodies together, with the ids kept for resuming and the answers that the proxy holds
    #[arg(long, value_name = "BYTES", default_value_t = 2 << 30, value_parser = |text: &str| size_from::<usize>(1, text))]
    pub max_buffered_bytes: usize,
    /// Maximum number of requests that are served at once
    #[arg(long, value_name = "N", default_value = "32768", value_parser = at_least_one)]
    pub max_concurrent_requests: u32,
    /// Maximum number of each tenant's requests that wait for --max-concurrent-requests, and that wait for --max-prefill-backlog-tokens; with 0, they are refused at once
    #[arg(long, value_name = "N", default_value_t = 100)]
    pub queue_size: u32,
    /// Longest time that a request waits in the queue
    #[arg(id = "queue-timeout-secs", long, value_name = "SECS", default_value = "60", value_parser = seconds)]
    pub queue_timeout: Duration,
    /// Maximum number of requests admitted each second; despite the name, it counts requests [default: no limit]
    #[arg(long, value_name = "N", value_parser = at_least_one)]
    pub rate_limit_tokens_per_second: Option<u32>,
    /// Maximum number of workers; where they register, twice as many such connections may be open
    #[arg(long, value_name = "N", default_value = "4096", value_parser = at_least_one)]
    pub max_workers: u32,
}
