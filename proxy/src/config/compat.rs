//! vllm-router's flags that do nothing here. Each is warned about or refused, and none is ignored.

use anyhow::{Result, bail};
use clap::{Arg, ArgAction, ArgMatches};

enum Verdict {
    /// Why it has no effect.
    Warn(&'static str),
    /// What to do instead.
    Refuse(&'static str),
}

const FLAGS: &[(Verdict, &[&str])] = &[
    (
        Verdict::Warn("the index of prefixes has a fixed size (--prefix-index-bytes)"),
        &["eviction-interval-secs"],
    ),
    (
        Verdict::Warn("it tunes kv_aware, which is not supported"),
        &[
            "router-temperature",
            "kv-penalty-host",
            "kv-penalty-external",
            "kv-penalty-disk",
            "kv-aware-session-affinity-ttl-secs",
            "kv-event-source",
            "kv-event-replay-source",
            "kv-event-block-size",
            "kv-event-model",
            "pd-kv-events",
        ],
    ),
    (
        Verdict::Warn(
            "the proxy starts at once, and admits each worker as soon as its /health answers",
        ),
        &[
            "worker-startup-timeout-secs",
            "worker-startup-check-interval",
        ],
    ),
    (
        Verdict::Warn("the log goes to standard error"),
        &["log-dir"],
    ),
    (
        Verdict::Warn("there is only one implementation"),
        &["mini-lb"],
    ),
    (
        Verdict::Refuse(
            "put such logic in a gateway in front, or use --client-api-key for access control",
        ),
        &[
            "wasm-middleware",
            "wasm-middleware-sha256",
            "wasm-middleware-route",
        ],
    ),
    (
        Verdict::Warn("requests are always routed by their model"),
        &["enable-igw"],
    ),
    (
        Verdict::Refuse("use --max-concurrent-requests and --queue-size to limit load"),
        &[
            "enable-program-scheduling",
            "program-scheduling-config-json",
        ],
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

/// Returns the warnings.
pub(super) fn check(matches: &ArgMatches) -> Result<Vec<String>> {
    let mut warnings = Vec::new();
    for (verdict, names) in FLAGS {
        for name in names.iter().filter(|name| matches.contains_id(name)) {
            match verdict {
                Verdict::Warn(reason) => warnings.push(format!("--{name} has no effect: {reason}")),
                Verdict::Refuse(instead) => bail!("--{name} is not supported: {instead}"),
            }
        }
    }
    Ok(warnings)
}
