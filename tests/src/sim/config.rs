//! What kind of worker to simulate.

use std::{
    net::{IpAddr, SocketAddr},
    sync::{
        Arc,
        atomic::{AtomicU16, Ordering::Relaxed},
    },
    time::Duration,
};

use clap::{Parser, ValueEnum};

use super::{Fault, kv_format::KvFormat};

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum Role {
    Prefill,
    Decode,
    /// With no connector
    Regular,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum Mode {
    /// MoRI-IO READ
    Read,
    /// MoRI-IO WRITE
    Write,
    NixlPull,
    NixlPush,
    Mooncake,
    /// An SGLang worker, with any back end
    Sglang,
}

impl Mode {
    pub fn is_moriio(self) -> bool {
        matches!(self, Self::Read | Self::Write)
    }
}

/// A simulated vLLM or SGLang worker that is stricter than the real one.
#[derive(Clone, Debug, Parser)]
#[command(name = "pdproxy-sim")]
pub struct SimConfig {
    #[arg(long)]
    pub role: Role,
    /// How KV moves between workers
    #[arg(long, default_value = "read")]
    pub mode: Mode,
    #[arg(long, default_value = "127.0.0.1")]
    pub host: IpAddr,
    /// HTTP port
    #[arg(long, default_value_t = 8000)]
    pub port: u16,
    /// Serve the routes only below this path, as a worker behind a gateway does
    #[arg(long, default_value = "")]
    pub root_path: String,
    /// MoRI-IO's handshake base, or the bootstrap port of Mooncake and SGLang
    #[arg(long, default_value_t = 6301)]
    pub handshake_port: u16,
    /// First of the dp x tp ports on which workers tell each other of transfers
    #[arg(long, default_value_t = 61005)]
    pub notify_port: u16,
    /// The proxy's discovery address
    #[arg(long)]
    pub register: Option<SocketAddr>,
    #[arg(long, default_value_t = 1)]
    pub dp: u16,
    #[arg(long, default_value_t = 1)]
    pub tp: u16,
    /// The hosts over which the DP ranks are spread, in rank order [default: --host alone]
    #[arg(long, value_delimiter = ',')]
    pub nodes: Vec<IpAddr>,
    /// Run only the ranks on --host, where each node has its own API server
    #[arg(long)]
    pub own_node_only: bool,
    /// Run only this rank of the instance, where each has its own API server
    #[arg(long)]
    pub own_rank: Option<u16>,
    /// Take MoRI-IO legs whose ids hold no addresses, as releases from 0.26 do
    #[arg(long)]
    pub plain_ids: bool,
    /// Act as vLLM's Rust API server, whose rank header names a rank of the whole instance
    #[arg(long)]
    pub rust_frontend: bool,
    #[arg(long, default_value = "sim")]
    pub model: String,
    /// The path of the weights, as /v1/models gives it
    #[arg(long, default_value = "/mnt/models")]
    pub root: String,
    /// The version of the weights. KV from another version gives wrong text
    #[arg(long, default_value_t = 0)]
    pub weights: u64,
    #[command(flatten)]
    pub format: KvFormat,
    /// Text that its chat template adds to every prompt
    #[arg(long, default_value = "")]
    pub template: String,
    /// Have recurrent state, which a transfer does not leave in the prefix cache
    #[arg(long)]
    pub hybrid: bool,
    /// As prefill, leave the prompt's last token to decode, as NIXL does for some models and all connectors with --hybrid
    #[arg(long)]
    pub drops_last_token: bool,
    /// As prefill, have the role kv_both, which makes it safe to load KV
    #[arg(long)]
    pub kv_both: bool,
    /// As SGLang, schedule by priority, with the highest first
    #[arg(long)]
    pub enable_priority_scheduling: bool,
    /// As SGLang, name this library as the one that moves its KV
    #[arg(long, default_value = "mori")]
    pub transfer_backend: String,
    /// Return routed experts, as with --enable-return-routed-experts
    #[arg(long)]
    pub routed_experts: bool,
    /// As decode, name its blocks in each answer, as NIXL does with bidirectional_kv_xfer
    #[arg(long)]
    pub bidirectional: bool,
    /// Take a chat's prompt ids without a connector, which 0.36 does only with this flag
    #[arg(long)]
    pub enable_prompt_token_ids: bool,
    /// Count a READ after the hold as no violation. It still gives wrong text, and spoils the cache
    #[arg(long)]
    pub may_read_late: bool,
    /// Return a prompt's ids modulo this, so that their text is as long as a real vocabulary's. They then stand for another prompt
    #[arg(long)]
    pub vocabulary: Option<u32>,
    /// Stream Chinese characters and emoji, whose bytes are split across tokens
    #[arg(long)]
    pub multibyte: bool,
    /// Leave the process's start time out of /metrics, as vLLM does with several API servers
    #[arg(long)]
    pub no_start_time: bool,
    /// LoRA adapters that it starts with
    #[arg(long)]
    pub lora: Vec<String>,
    /// LoRA adapters that it loads when a request names them, as with a resolver plugin
    #[arg(long)]
    pub resolvable_lora: Vec<String>,
    /// What /version says; 0.19, 0.20, 0.26 and 0.36 also behave as those releases do
    #[arg(long, default_value = "0.35.0")]
    pub vllm_version: String,
    #[arg(long, default_value_t = 1 << 24)]
    pub max_model_len: u64,
    /// KV blocks of 16 tokens on each rank
    #[arg(long, default_value_t = 1 << 22)]
    pub blocks: u32,
    /// Sequences that each decode rank runs at once; others wait in order of arrival
    #[arg(long, default_value_t = 1 << 20)]
    pub max_num_seqs: u32,
    /// Prompt tokens that prefill reports as a cache hit
    #[arg(long, default_value_t = 0)]
    pub cached_tokens: u64,
    /// Give no cache hits in the usage of completions and chat, as vLLM does by default
    #[arg(long)]
    pub no_prompt_tokens_details: bool,
    /// Size of each rank's LRU prefix cache. With one, a rank computes its prompts one at a time
    #[arg(long, default_value_t = 0)]
    pub cache_tokens: u64,
    /// Say in /metrics that prefix caching is off
    #[arg(long, conflicts_with = "cache_tokens")]
    pub no_prefix_caching: bool,
    /// Publish each rank's KV events. A cache reset is reported with the rank's next request
    #[arg(long, requires = "cache_tokens")]
    pub kv_events: bool,
    /// The port of rank 0's PUB socket, to which other ranks add their rank; 0 takes free ports
    #[arg(long, default_value_t = 5557)]
    pub kv_events_port: u16,
    /// The same for the sockets that replay events
    #[arg(long, default_value_t = 5657)]
    pub kv_replay_port: u16,
    /// Messages that each rank keeps for replay; with 0 it has no replay socket
    #[arg(long, default_value_t = 10_000)]
    pub kv_replay_steps: usize,
    /// The most tokens that one message stores, as with chunked prefill [default: no limit]
    #[arg(long)]
    pub kv_chunk_tokens: Option<u64>,
    /// Time to compute each token that is not in that cache
    #[arg(long = "token-us", default_value = "0", value_parser = microseconds)]
    pub token_time: Duration,
    /// Time between the tokens of a stream
    #[arg(long = "step-ms", default_value = "0", value_parser = milliseconds)]
    pub step: Duration,
    /// Instead, have each completion's tokens fall due this far apart, with that time as their text
    #[arg(long = "pace-us", value_parser = microseconds)]
    pub pace: Option<Duration>,
    #[arg(long = "prefill-ms", default_value = "0", value_parser = milliseconds)]
    pub prefill_time: Duration,
    /// Time from the end of a prefill until its answer is sent
    #[arg(long = "answer-ms", default_value = "0", value_parser = milliseconds)]
    pub answer_time: Duration,
    /// Time from the API server to the engine, during which a closed leg leaves no trace
    #[arg(long = "intake-ms", default_value = "0", value_parser = milliseconds)]
    pub intake_time: Duration,
    /// Time that decode waits before it allocates blocks
    #[arg(long = "queue-ms", default_value = "0", value_parser = milliseconds)]
    pub queue_time: Duration,
    /// Time for which a parser holds back a stream's first text, after the engine has begun
    #[arg(long = "reasoning-ms", default_value = "0", value_parser = milliseconds)]
    pub reasoning_time: Duration,
    /// Time between the comments that a stalled stream sends [default: none]
    #[arg(long = "keep-alive-ms", value_parser = milliseconds)]
    pub keep_alive: Option<Duration>,
    /// Also close a connection that brings no first request in 5 s, as a gateway may. uvicorn does not
    #[arg(long)]
    pub closes_unused: bool,
    /// How long prefill holds blocks that nobody takes
    #[arg(long = "defer-timeout-ms", default_value = "60000", value_parser = milliseconds)]
    pub defer_timeout: Duration,
    /// How long the process claims to have run before it started
    #[arg(long = "uptime-ms", default_value = "0", value_parser = milliseconds)]
    pub uptime: Duration,
    /// Bearer token that every request must carry, health checks too
    #[arg(long)]
    pub api_key: Option<String>,
    /// A fault, and the share of requests that it strikes [default: all]
    #[arg(long = "fault", value_name = "NAME[=SHARE]", value_parser = fault_with_share)]
    pub faults: Vec<(Fault, f64)>,
    #[arg(long, default_value_t = 0)]
    pub seed: u64,
    /// Leave the engines out of /metrics, as vLLM does with this flag
    #[arg(long)]
    pub disable_log_stats: bool,
    /// Serve /is_sleeping and /server_info, as vLLM does with VLLM_SERVER_DEV_MODE=1
    #[arg(long)]
    pub can_sleep: bool,
    /// The handshake ports of earlier starts, which a leg may still name.
    #[arg(skip)]
    pub earlier_ports: Vec<u16>,
    /// Keep every request, for a test to look at.
    #[arg(skip)]
    pub record: bool,
    #[arg(skip)]
    pub tls: Option<Arc<rustls::ServerConfig>>,
}

fn milliseconds(text: &str) -> Result<Duration, std::num::ParseIntError> {
    text.parse().map(Duration::from_millis)
}

fn microseconds(text: &str) -> anyhow::Result<Duration> {
    Ok(Duration::try_from_secs_f64(text.parse::<f64>()? / 1e6)?)
}

fn fault_with_share(text: &str) -> Result<(Fault, f64), String> {
    let (name, share) = text.split_once('=').unwrap_or((text, "1"));
    let share = share
        .parse()
        .map_err(|_| format!("{share} is not a number"))?;
    Ok((Fault::from_str(name, false)?, share))
}

impl SimConfig {
    pub(crate) fn is_sglang(&self) -> bool {
        self.mode == Mode::Sglang
    }

    pub(crate) fn is_consumer(&self) -> bool {
        self.role == Role::Decode || self.kv_both
    }

    pub(crate) fn shortens_prompts(&self) -> bool {
        self.hybrid || self.drops_last_token
    }

    pub fn address(&self) -> SocketAddr {
        SocketAddr::new(self.host, self.port)
    }

    /// Gives a MoRI-IO worker a handshake port that its peers have not seen. It is never bound.
    pub(super) fn move_handshake_port(&mut self) {
        static STARTS: AtomicU16 = AtomicU16::new(0);
        if self.mode.is_moriio() {
            self.earlier_ports.push(self.handshake_port);
            self.handshake_port = 30_000 + STARTS.fetch_add(1, Relaxed) % 4000 * 8;
        }
    }

    pub(super) fn has_had_port(&self, handshake_port: u16) -> bool {
        handshake_port == self.handshake_port || self.earlier_ports.contains(&handshake_port)
    }

    pub fn zmq_address(&self) -> String {
        format!(
            "host:{},handshake:{},notify:{}",
            self.hosts()[0],
            self.handshake_port,
            self.notify_port
        )
    }

    pub(super) fn hosts(&self) -> &[IpAddr] {
        if self.nodes.is_empty() {
            std::slice::from_ref(&self.host)
        } else {
            &self.nodes
        }
    }

    /// The instance's ranks that are behind this API server.
    pub(super) fn ranks(&self) -> std::ops::Range<u16> {
        self.own_rank
            .map_or(self.ranks_with_one_bootstrap(), |rank| rank..rank + 1)
    }

    /// The ranks that Mooncake's bootstrap server lists.
    pub(super) fn ranks_with_one_bootstrap(&self) -> std::ops::Range<u16> {
        let per_node = self.dp / self.hosts().len() as u16;
        match self
            .hosts()
            .iter()
            .position(|&host| host == self.host)
            .filter(|_| self.own_node_only)
        {
            Some(node) => node as u16 * per_node..(node as u16 + 1) * per_node,
            None => 0..self.dp,
        }
    }

    /// The instance's rank that a rank header selects, if this API server has it.
    pub(super) fn rank_for_header(&self, header: u16) -> Option<u16> {
        let ranks = self.ranks();
        let first = if self.rust_frontend { 0 } else { ranks.start };
        header
            .checked_add(first)
            .filter(|rank| ranks.contains(rank))
    }

    /// Whether the release is older than 0.`minor`.
    pub(super) fn is_before(&self, minor: u32) -> bool {
        let own = self.vllm_version.strip_prefix("0.");
        own.and_then(|rest| rest.split('.').next()?.parse::<u32>().ok())
            .is_some_and(|own| own < minor)
    }

    pub(super) fn is_0_19(&self) -> bool {
        self.vllm_version.starts_with("0.19.")
    }

    pub(super) fn is_before_0_26(&self) -> bool {
        self.is_0_19() || self.vllm_version.starts_with("0.20.")
    }

    pub(super) fn is_before_0_35(&self) -> bool {
        ["0.19.", "0.20.", "0.26."]
            .iter()
            .any(|old| self.vllm_version.starts_with(old))
    }
}
