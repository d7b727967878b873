//! Declares the flags of llm-d's sidecar, with their defaults and variables.

use std::{path::PathBuf, time::Duration};

use clap::{Args, Parser, ValueEnum};
use ipnet::IpNet;

use crate::{
    config::{ListenAddress, LogLevel, PoolGroup, PoolName, parallel_size, port, values},
    net::Host,
};

/// clap would give a field that says `bool` no value, and Go's switches may have one.
type Switch = bool;

/// Stand in for llm-d's routing sidecar in a decode pod, with the same flags
#[derive(Debug, Parser)]
#[command(name = "pdproxy sidecar", version, args_override_self = true)]
pub(super) struct Flags {
    /// Port that the gateway connects to
    #[arg(long, default_value_t = 8000, value_parser = port())]
    pub port: u16,
    /// Address that the gateway connects to [default: all interfaces]
    #[arg(long)]
    pub host: Option<String>,
    /// Port of the decode worker, on localhost [default: 8200]
    #[arg(long, value_name = "PORT", value_parser = port())]
    pub model_server_port: Option<u16>,
    /// Number of DP ranks with a port of their own; rank r adds r to --port and --model-server-port
    #[arg(long, value_name = "N", default_value = "1", value_parser = parallel_size)]
    pub data_parallel_size: u16,
    /// nixlv2 for NIXL and MoRI-IO, mooncake or sglang [default: nixlv2]
    #[arg(long, value_name = "CONNECTOR")]
    pub kv_connector: Option<String>,
    /// Port of each prefill worker's Mooncake bootstrap server
    #[arg(long, value_name = "PORT", default_value_t = 8998, value_parser = port(), env = "MOONCAKE_BOOTSTRAP_PORT")]
    pub mooncake_bootstrap_port: u16,
    /// Port of each SGLang prefill worker's bootstrap server [default: the one that the worker names]
    #[arg(long, value_name = "PORT", value_parser = port(), env = "SGLANG_BOOTSTRAP_PORT")]
    pub sglang_bootstrap_port: Option<u16>,
    /// If the header lists several prefill workers, take a random one and not the first
    #[arg(long, default_value_t = false, env = "ENABLE_PREFILLER_SAMPLING")]
    pub enable_prefiller_sampling: Switch,
    /// How often a prefill leg is sent again after a 502, 503 or 504
    #[arg(long, value_name = "N", default_value_t = 0)]
    pub prefill_max_retries: u32,
    /// Pause before each of those retries
    #[arg(long, value_name = "TIME", default_value = "200ms", value_parser = values::seconds)]
    pub prefill_retry_backoff: Duration,

    /// Refuse prefill workers that are not pods of --inference-pool; with false, allow any [default: on if a pool is named, and otherwise public addresses are refused]
    #[arg(long)]
    pub enable_ssrf_protection: Option<Switch>,
    /// The InferencePool, as NAMESPACE/NAME or as a name in the namespace default
    #[arg(long, value_name = "POOL", env = "INFERENCE_POOL")]
    pub inference_pool: Option<PoolName>,
    /// The InferencePool's API group
    #[arg(
        long,
        value_name = "GROUP",
        default_value = "inference.networking.k8s.io"
    )]
    pub pool_group: PoolGroup,
    /// Networks of other sidecars whose prefill legs this pod's worker may take; the pool's pods always may
    #[arg(long, value_name = "CIDR", value_delimiter = ',', value_parser = values::network)]
    pub trusted_sidecars: Vec<IpNet>,

    /// Serve the gateway over TLS; --secure-serving is another name for it
    #[arg(long, alias = "secure-serving", default_value_t = true)]
    pub secure_proxy: Switch,
    /// Folder that holds tls.crt and tls.key [default: a self-signed certificate]
    #[arg(long, value_name = "FOLDER")]
    pub cert_path: Option<PathBuf>,
    /// The oldest TLS that the gateway may use; versions before 1.2 count as 1.2
    #[arg(long, value_name = "VERSION", default_value = "VersionTLS12")]
    pub tls_min_version: TlsVersion,
    /// The TLS 1.2 cipher suites that the gateway may use, by their IANA names [default: all that pdproxy has]
    #[arg(long, value_name = "NAME,...", value_delimiter = ',')]
    pub tls_cipher_suites: Vec<String>,
    /// The workers to reach over TLS
    #[arg(long, value_name = "STAGE,...", value_delimiter = ',')]
    pub enable_tls: Vec<Stage>,
    /// The workers whose certificates are not checked
    #[arg(long, value_name = "STAGE,...", value_delimiter = ',')]
    pub tls_insecure_skip_verify: Vec<Stage>,

    #[command(flatten)]
    pub moriio: Moriio,

    /// Port for pdproxy's own metrics and status page; with 0 there is none
    #[arg(long, value_name = "PORT", default_value_t = 0)]
    pub metrics_port: u16,
    /// Where those are served if --metrics-port is 0
    #[arg(long, value_name = "[HOST]:PORT", env = "MORIIO_METRICS_ADDR")]
    pub metrics_address: Option<ListenAddress>,
    /// Export traces, as the OTEL_* variables say
    #[arg(long, default_value_t = false)]
    pub tracing: Switch,
    /// debug, info, error, or a verbosity, where 4 and above mean debug
    #[arg(long, value_name = "LEVEL", default_value = "info", value_parser = log_level)]
    pub zap_log_level: LogLevel,
    /// YAML whose keys are the names of flags; a flag on the command line wins
    #[arg(long, value_name = "YAML", conflicts_with = "configuration_file")]
    pub configuration: Option<String>,
    /// A file that holds such YAML
    #[arg(long, value_name = "PATH")]
    pub configuration_file: Option<PathBuf>,

    #[command(flatten)]
    pub older: OlderSpellings,
    #[command(flatten)]
    pub absent: AbsentFeatures,
    /// Go's parser skips such words.
    #[arg(hide = true)]
    pub stray_words: Vec<String>,
}

#[derive(Debug, Args)]
pub(super) struct Moriio {
    /// The workers run MoRI-IO in WRITE mode; READ needs no flag
    #[arg(id = "moriio-write-mode", long, default_value_t = false)]
    pub write_mode: Switch,
    /// Send both WRITE legs at once, where that is safe
    #[arg(id = "moriio-parallel-dispatch", long, default_value_t = false)]
    pub parallel_dispatch: Switch,
    /// How long such legs wait for prefill before the answer is 504
    #[arg(id = "moriio-parallel-decode-wait-timeout", long, value_name = "TIME", default_value = PREFILL_WAIT, value_parser = prefill_wait)]
    pub prefill_wait: Duration,
    /// The address or name at which prefill reaches this pod, which WRITE needs
    #[arg(id = "moriio-local-pod-ip", long, value_name = "HOST", env = "POD_IP")]
    pub own_host: Option<Host>,
    /// Prefill's first handshake port
    #[arg(id = "moriio-prefill-handshake-port", long, value_name = "PORT", default_value_t = 6301, value_parser = port())]
    pub prefill_handshake_port: u16,
    /// Prefill's first notify port
    #[arg(id = "moriio-prefill-notify-port", long, value_name = "PORT", default_value_t = 61005, value_parser = port())]
    pub prefill_notify_port: u16,
    /// Decode's first handshake port
    #[arg(id = "moriio-decode-handshake-port", long, value_name = "PORT", default_value_t = 6301, value_parser = port())]
    pub decode_handshake_port: u16,
    /// Decode's first notify port
    #[arg(id = "moriio-decode-notify-port", long, value_name = "PORT", default_value_t = 61005, value_parser = port())]
    pub decode_notify_port: u16,
    /// The TP size of both workers
    #[arg(id = "moriio-tp-size", long, value_name = "N", default_value = "1", value_parser = parallel_size)]
    pub tp_size: u16,
    /// The DP size of both instances
    #[arg(id = "moriio-dp-size", long, value_name = "N", default_value = "1", value_parser = dp_size)]
    pub dp_size: u16,
    /// The DP ranks on each node of an instance that spans several
    #[arg(
        id = "moriio-dp-size-local",
        long,
        value_name = "N",
        default_value_t = 0
    )]
    pub ranks_per_node: u16,
    /// The nodes of the prefill instance, in rank order
    #[arg(
        id = "moriio-remote-hosts",
        long,
        value_name = "HOST,...",
        value_delimiter = ','
    )]
    pub prefill_nodes: Vec<Host>,
    /// The nodes of the decode instance, in rank order
    #[arg(
        id = "moriio-decode-hosts",
        long,
        value_name = "HOST,...",
        value_delimiter = ','
    )]
    pub decode_nodes: Vec<Host>,
    /// How often those names are looked up again
    #[arg(id = "moriio-dns-ttl", long, value_name = "SECS", default_value = "30", value_parser = values::positive_seconds,
        env = "MORIIO_DNS_RESOLVE_TTL_SECONDS")]
    pub resolve_every: Duration,
    /// Longest wait for such a look-up
    #[arg(id = "moriio-dns-timeout", long, value_name = "SECS", default_value = "5", value_parser = values::positive_seconds,
        env = "MORIIO_DNS_RESOLVE_TIMEOUT_SECONDS")]
    pub resolve_timeout: Duration,
}

/// llm-d has deprecated or removed these. The newer flag wins.
#[derive(Debug, Args)]
pub(super) struct OlderSpellings {
    /// Older name of --model-server-port
    #[arg(long, value_name = "PORT", value_parser = port())]
    pub vllm_port: Option<u16>,
    /// Older name of --kv-connector
    #[arg(long)]
    pub connector: Option<String>,
    /// Older form of --enable-tls prefiller
    #[arg(long, default_value_t = false)]
    pub prefiller_use_tls: Switch,
    /// Older form of --enable-tls decoder
    #[arg(long, default_value_t = false)]
    pub decoder_use_tls: Switch,
    /// Older form of --tls-insecure-skip-verify prefiller
    #[arg(long, default_value_t = false)]
    pub prefiller_tls_insecure_skip_verify: Switch,
    /// Older form of --tls-insecure-skip-verify decoder
    #[arg(long, default_value_t = false)]
    pub decoder_tls_insecure_skip_verify: Switch,
    /// Older form of the name in --inference-pool
    #[arg(long, value_name = "NAME", env = "INFERENCE_POOL_NAME")]
    pub inference_pool_name: Option<String>,
    /// Older form of the namespace in --inference-pool
    #[arg(
        long,
        value_name = "NAMESPACE",
        default_value = "default",
        env = "INFERENCE_POOL_NAMESPACE"
    )]
    pub inference_pool_namespace: String,
}

/// What pdproxy does not do. A flag is refused if leaving it out would break or expose something.
#[derive(Debug, Args)]
pub(super) struct AbsentFeatures {
    /// Refused, as there is no encoder stage
    #[arg(long, value_name = "CONNECTOR")]
    pub ec_connector: Option<String>,
    /// Refused, as the metrics port has no TLS
    #[arg(long, value_name = "FOLDER")]
    pub metrics_cert_dir: Option<String>,
    /// Ignored with a warning: prefixes are not pulled from other workers
    #[arg(long, default_value_t = false)]
    pub enable_p2p_pull: Switch,
    /// Ignored with a warning, for the same reason
    #[arg(long, value_name = "PORT", env = "P2P_CONNECTOR_PORT")]
    pub p2p_connector_port: Option<String>,
    /// Ignored with a warning: each answer comes from one decode leg
    #[arg(long, value_name = "N", default_value_t = 0)]
    pub decode_chunk_size: u32,
    /// Ignored with a warning: each thread keeps up to 256 idle connections to a worker
    #[arg(long, value_name = "N")]
    pub max_idle_conns_per_host: Option<i64>,
    /// Ignored with a warning: the log has one format
    #[arg(long, default_value_t = false)]
    pub zap_devel: Switch,
    /// Ignored with a warning, for the same reason
    #[arg(long, value_name = "NAME")]
    pub zap_encoder: Option<String>,
    /// Ignored with a warning, for the same reason
    #[arg(long, value_name = "LEVEL")]
    pub zap_stacktrace_level: Option<String>,
    /// Ignored with a warning, for the same reason
    #[arg(long, value_name = "NAME")]
    pub zap_time_encoding: Option<String>,
    /// Ignored with a warning: use --zap-log-level
    #[arg(long = "v", value_name = "N")]
    pub verbosity: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub(super) enum Stage {
    Prefiller,
    Decoder,
    Encoder,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub(super) enum TlsVersion {
    #[value(name = "VersionTLS12", aliases = ["VersionTLS10", "VersionTLS11"])]
    V1_2,
    #[value(name = "VersionTLS13")]
    V1_3,
}

const PREFILL_WAIT: &str = "30s";

/// llm-d reads 0 as the default, here and in [`dp_size`].
fn prefill_wait(text: &str) -> Result<Duration, String> {
    match values::seconds(text)? {
        Duration::ZERO => values::seconds(PREFILL_WAIT),
        wait => Ok(wait),
    }
}

fn dp_size(text: &str) -> Result<u16, &'static str> {
    parallel_size(if text == "0" { "1" } else { text })
}

fn log_level(text: &str) -> Result<LogLevel, &'static str> {
    match (&*text.to_ascii_lowercase(), text.parse::<u8>()) {
        ("debug", _) | (_, Ok(4..)) => Ok(LogLevel::Debug),
        ("info", _) | (_, Ok(_)) => Ok(LogLevel::Info),
        ("warn", _) => Ok(LogLevel::Warning),
        ("error" | "panic", _) => Ok(LogLevel::Error),
        _ => Err("expected debug, info, error or a number"),
    }
}
