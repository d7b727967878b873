//! The proxy's own flags that a sidecar takes too, with the proxy's help and parsers.

use anyhow::{Context, Result};
use clap::{Arg, ArgMatches, CommandFactory, parser::ValueSource};

use crate::config::Config;

/// [`apply`] has a line for each.
const NAMES: [&str; 23] = [
    "access-log",
    "allow-unequal-tp",
    "assume-vllm-version",
    "client-timeout-secs",
    "disable-http2",
    "drain-timeout-secs",
    "ebpf",
    "ebpf-redirect-cgroup",
    "first-token-timeout-secs",
    "kv-hold-secs",
    "log-format",
    "max-buffered-bytes",
    "max-concurrent-requests",
    "max-payload-size",
    "max-workers",
    "no-weights-probe",
    "pass-prompt-ids-from",
    "request-timeout-secs",
    "routing-headers",
    "shards",
    "stream-idle-timeout-secs",
    "worker-ca-path",
    "write-order",
];
/// Where a sidecar's default differs from the proxy's.
const OWN_DEFAULTS: [(&str, &str); 3] = [
    ("drain-timeout-secs", "60"),
    ("log-format", "json"),
    ("max-workers", "1024"),
];

pub(super) fn arguments() -> Vec<Arg> {
    let with_default = |flag: &Arg| {
        let long = flag.get_long().filter(|long| NAMES.contains(long))?;
        let flag = flag.clone().help_heading("The proxy's own flags");
        Some(match OWN_DEFAULTS.iter().find(|(name, _)| *name == long) {
            Some((_, value)) => flag.default_value(value),
            None => flag,
        })
    };
    let proxy = Config::command();
    proxy.get_arguments().filter_map(with_default).collect()
}

pub(super) fn apply(matches: &ArgMatches, config: &mut Config) -> Result<()> {
    config.serving.shards = matches.get_one("shards").copied();
    config.serving.ebpf = value(matches, "ebpf")?;
    config.serving.ebpf_redirect_cgroup = matches.get_one("ebpf_redirect_cgroup").cloned();
    config.serving.disable_http2 = value(matches, "disable_http2")?;
    // Unless this is given, it follows from llm-d's flags.
    if matches.value_source("write_order") != Some(ValueSource::DefaultValue) {
        config.workers.write_order = value(matches, "write_order")?;
    }
    config.workers.allow_unequal_tp = value(matches, "allow_unequal_tp")?;
    config.workers.no_weights_probe = value(matches, "no_weights_probe")?;
    config.workers.assume_vllm_version = matches.get_one("assume_vllm_version").copied();
    config.routing.pass_prompt_ids_from = value(matches, "pass_prompt_ids_from")?;
    config.routing.routing_headers = value(matches, "routing_headers")?;
    config.deadlines.request = value(matches, "request-timeout-secs")?;
    config.deadlines.first_token = value(matches, "first-token-timeout-secs")?;
    config.deadlines.stream_idle = value(matches, "stream-idle-timeout-secs")?;
    config.deadlines.kv_hold = value(matches, "kv-hold-secs")?;
    config.deadlines.client = value(matches, "client-timeout-secs")?;
    config.deadlines.drain = value(matches, "drain-timeout-secs")?;
    config.limits.max_payload_size = value(matches, "max_payload_size")?;
    config.limits.max_buffered_bytes = value(matches, "max_buffered_bytes")?;
    config.limits.max_concurrent_requests = value(matches, "max_concurrent_requests")?;
    config.limits.max_workers = value(matches, "max_workers")?;
    config.access.worker_ca_path = matches.get_one("worker_ca_path").cloned();
    config.telemetry.log_format = value(matches, "log_format")?;
    config.telemetry.access_log = value(matches, "access_log")?;
    Ok(())
}

fn value<T: Copy + Send + Sync + 'static>(matches: &ArgMatches, id: &str) -> Result<T> {
    let value = matches.get_one(id).copied();
    value.with_context(|| format!("{id} has no default"))
}
