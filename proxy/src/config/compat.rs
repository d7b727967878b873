//! Some flags of vllm-router and of SGLang's router have no counterpart here. The proxy still parses them, so that it
//! can warn about each one or refuse to start, instead of ignoring it silently.

use anyhow::{Result, bail};
use clap::{Arg, ArgAction, ArgMatches};

use self::Handling::{Refuse, Warn};

pub(super) enum Handling {
    /// The proxy starts, and gives this reason why the flag has no effect.
    Warn(&'static str),
    /// The proxy exits, and gives this advice on what to use instead.
    Refuse(&'static str),
}

pub(super) const USE_A_CLIENT_KEY: &str =
    "use --client-api-key, or check keys in a gateway in front";

pub(super) const FLAGS: &[(Handling, &[&str])] = &[
    (
        Warn("the index of prefixes has a fixed size (--prefix-index-bytes)"),
        &["eviction-interval-secs", "eviction-interval"],
    ),
    (
        Warn("cache_aware always takes the best slot"),
        &["router-temperature"],
    ),
    (
        Warn("--decode-policy sticky_least_loaded and --session-idle-secs do that job"),
        &["kv-aware-session-affinity-ttl-secs"],
    ),
    (
        Warn("the events and the workers say that themselves"),
        &["kv-event-block-size", "kv-event-model"],
    ),
    (
        Warn("the proxy starts at once, and admits each worker as soon as its /health answers"),
        &[
            "worker-startup-timeout-secs",
            "worker-startup-check-interval",
        ],
    ),
    (Warn("the log goes to standard error"), &["log-dir"]),
    (Warn("there is only one implementation"), &["mini-lb"]),
    (
        Refuse("put such logic in a gateway in front, or use --client-api-key for access control"),
        &[
            "wasm-middleware",
            "wasm-middleware-sha256",
            "wasm-middleware-route",
        ],
    ),
    (
        Warn("requests are always routed by their model"),
        &["enable-igw"],
    ),
    (
        Refuse("use --max-prefill-backlog-tokens, with --tenants-file for priorities"),
        &[
            "enable-program-scheduling",
            "program-scheduling-config-json",
        ],
    ),
    (Refuse(USE_A_CLIENT_KEY), &["api-key-validation-urls"]),
    (
        Refuse("run the encoder inside the prefill workers"),
        &["epd-config"],
    ),
    (
        Warn("each worker is asked which engine it runs"),
        &["backend", "runtime"],
    ),
    (
        Warn("the proxy stores no responses"),
        &[
            "history-backend",
            "oracle-connect-descriptor",
            "oracle-password",
            "oracle-pool-max",
            "oracle-pool-min",
            "oracle-pool-timeout-secs",
            "oracle-tns-alias",
            "oracle-username",
            "oracle-wallet-path",
            "postgres-db-url",
            "postgres-pool-max",
            "redis-pool-max",
            "redis-retention-days",
            "redis-url",
        ],
    ),
    (
        Warn("profiling is started with POST /start_profile"),
        &["profile"],
    ),
    (
        Warn("a connection to a worker is reused only within 4 s"),
        &["pool-idle-timeout-secs"],
    ),
    (
        Warn("spans cannot be left out by path"),
        &["otel-excluded-paths"],
    ),
    (
        Warn("each DP rank of an SGLang worker is always placed by itself"),
        &["dp-aware"],
    ),
    (
        Warn(
            "a worker is admitted only once it answers: raise --health-failure-threshold to keep it in",
        ),
        &["disable-health-check"],
    ),
    (
        Warn("the time to connect to a worker is fixed"),
        &["connect-timeout-secs"],
    ),
    (
        Warn(
            "sticky_least_loaded gives a new session the idlest slot, and keeps it for --session-idle-secs",
        ),
        &["assignment-mode", "max-idle-secs"],
    ),
    (
        Warn("there is no bucket policy"),
        &["bucket-adjust-interval-secs"],
    ),
    (
        Warn("the buckets are fixed"),
        &["prometheus-duration-buckets"],
    ),
    (
        Warn("the workers tokenize, render and parse"),
        &[
            "chat-template",
            "model-path",
            "reasoning-parser",
            "tokenizer-cache-enable-l0",
            "tokenizer-cache-enable-l1",
            "tokenizer-cache-l0-max-entries",
            "tokenizer-cache-l1-max-memory",
            "tokenizer-path",
            "tool-call-parser",
        ],
    ),
    (Refuse("the proxy runs no tools"), &["mcp-config-path"]),
    (
        Refuse("use --admin-api-key"),
        &[
            "control-plane-api-keys",
            "control-plane-audit-enabled",
            "jwt-audience",
            "jwt-issuer",
            "jwt-jwks-uri",
            "jwt-role-mapping",
        ],
    ),
    (
        Refuse("use --worker-ca-path, --worker-cert-path and --worker-key-path"),
        &["ca-cert-paths", "client-cert-path", "client-key-path"],
    ),
];

pub(super) fn arguments() -> impl Iterator<Item = Arg> {
    let names = FLAGS.iter().flat_map(|(_, names)| *names);
    names.map(|&name| {
        Arg::new(name)
            .long(name)
            .num_args(0..)
            .allow_negative_numbers(true)
            .action(ArgAction::Append)
            .hide(true)
    })
}

/// Fails if a refused flag was given, and otherwise returns a warning for each flag that was.
pub(super) fn check(matches: &ArgMatches) -> Result<Vec<String>> {
    let mut warnings = Vec::new();
    for (handling, names) in FLAGS {
        for name in names.iter().filter(|name| matches.contains_id(name)) {
            match handling {
                Warn(reason) => warnings.push(format!("--{name} has no effect: {reason}")),
                Refuse(instead) => bail!("--{name} is not supported: {instead}"),
            }
        }
    }
    Ok(warnings)
}
