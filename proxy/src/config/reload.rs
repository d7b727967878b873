//! Works out what a new version of `--config` changes in a running process.

use std::fs;

use anyhow::{Context, Result, ensure};

use super::{Config, Sources, command_line::definition, file::File};

/// The keys that are read anew for each request, probe or snapshot, or that `process/reconfigure.rs` applies. One that
/// ends with a dash stands for all that begin so.
const LIVE: &[&str] = &[
    "request-id-headers",
    "cors-allowed-origins",
    "prefill",
    "decode",
    "worker-urls",
    "moriio-",
    "write-order",
    "allow-",
    "cache-threshold",
    "balance-",
    "max-tree-size",
    "kv-penalty-",
    "warm-up-secs",
    "pass-",
    "no-prefix-fetch",
    "early-first-token",
    "ttft-target-ms",
    "itl-target-ms",
    "decode-fallback",
    "routing-headers",
    "request-timeout-secs",
    "first-token-timeout-secs",
    "stream-idle-timeout-secs",
    "sse-keep-alive-secs",
    "kv-hold-secs",
    "drain-timeout-secs",
    "retry-",
    "disable-retries",
    "resume-streams",
    "cb-",
    "disable-circuit-breaker",
    "health-",
    "max-payload-size",
    "max-buffered-bytes",
    "max-concurrent-requests",
    "queue-",
    "rate-limit-tokens-per-second",
    "api-key",
    "api-key-file",
    "client-api-",
    "admin-",
    "tls-",
    "worker-ca-path",
    "worker-cert-path",
    "worker-key-path",
    "tenant-header",
    "trusted-gateways",
    "log-level",
    "access-log",
    "own-worker-metrics",
];
/// New workers may be meant for new values of these, so they wait for the same takeover.
const KINDS_OF_WORKERS: [&str; 6] = [
    "vllm-pd-disaggregation",
    "kv-connector",
    "worker-tls",
    "intra-node-data-parallel-size",
    "prefill-dp-size",
    "decode-dp-size",
];
const LISTS_OF_WORKERS: [&str; 4] = ["prefill", "decode", "worker-urls", "moriio-nodes"];

pub(super) fn is_live(key: &str) -> bool {
    let covers = |live: &&str| *live == key || (live.ends_with('-') && key.starts_with(live));
    LIVE.iter().any(covers)
}

pub(crate) struct Reloaded {
    /// It has the old values of the keys that need a takeover.
    pub config: Config,
    pub applied: Vec<String>,
    pub need_takeover: Vec<String>,
    pub warnings: Vec<String>,
}

impl Config {
    /// Whether the file still is as it was read.
    pub fn is_current(&self) -> bool {
        let is_same =
            |file: &File| fs::read(&file.path).is_ok_and(|bytes| bytes == file.text.as_bytes());
        self.sources.file.as_ref().is_none_or(is_same)
    }

    /// Fails unless a new process could start with the file. Returns `None` if there is no file.
    pub fn reload(&self) -> Result<Option<Reloaded>> {
        let Some(old) = &self.sources.file else {
            return Ok(None);
        };
        let mut file = File::read(&old.path, &definition())?;
        // An editor or a shell empties the file before it writes it.
        ensure!(
            old.text.is_empty() || !file.text.is_empty(),
            "{} is empty",
            old.path.display()
        );
        let with = |file| {
            Self::from_sources(Sources {
                file: Some(file),
                ..self.sources.clone()
            })
        };
        let (wanted, warnings) = with(file.clone())?;

        let values = wanted.sources.values.iter();
        let changed = values.filter(|&(key, value)| self.sources.values.get(key) != Some(value));
        let changed: Vec<_> = changed.map(|(key, _)| key.clone()).collect();
        let has_other_kinds = changed.iter().any(|key| KINDS_OF_WORKERS.contains(&&**key));
        let (applied, need_takeover): (Vec<_>, Vec<_>) = changed.into_iter().partition(|key| {
            is_live(key) && !(has_other_kinds && LISTS_OF_WORKERS.contains(&&**key))
        });
        for key in &need_takeover {
            file.flags.remove(key);
            file.flags
                .extend(old.flags.get(key).map(|entry| (key.clone(), entry.clone())));
        }
        let context = || format!("a takeover is needed for {}", need_takeover.join(", "));
        let (config, _) = with(file).with_context(context)?;
        Ok(Some(Reloaded {
            config,
            applied,
            need_takeover,
            warnings,
        }))
    }
}

#[test]
fn every_live_key_is_a_flag() {
    let command = definition();
    for live in LIVE.iter().chain(&KINDS_OF_WORKERS) {
        let mut keys = super::sources::keys(&command).map(|(key, _)| key);
        assert!(
            keys.any(|key| key == *live || (live.ends_with('-') && key.starts_with(live))),
            "{live}"
        );
    }
}
