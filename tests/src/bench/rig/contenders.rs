//! The ways of placing requests that the routing benchmark compares, and how each is started.

use std::time::Duration;

use clap::ValueEnum;

use crate::{
    bench::{hints, subject::Subject},
    harness::{Layout, Ports, Proxy, cgroup::Cgroup, eventually},
    sim::{Mode, Sim},
};

const DAEMONS: u16 = 8;
const DECODE_WORKERS: usize = 4;

/// Each yardstick comes before the contenders that are compared with it.
#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
pub enum Contender {
    /// The client reads the workers' real caches and queues
    Oracle,
    /// One daemon, with KV events and --place-at-once
    AtOnce,
    /// One daemon, without KV events
    One,
    /// One daemon, with KV events
    OneEvents,
    /// Eight daemons that know nothing of each other
    Eight,
    /// Eight daemons that exchange hints
    EightHints,
    /// Eight daemons with hints and KV events
    EightHintsEvents,
    /// vllm-router's cache_aware
    VllmCacheAware,
    /// The same with its program scheduling
    VllmPrograms,
    /// vllm-router's kv_aware, with KV events
    VllmKvAware,
    /// One daemon with --policy least_loaded
    LeastLoaded,
    /// One daemon with --policy round_robin
    RoundRobin,
}

#[derive(Clone, Copy)]
pub(crate) struct Prefill {
    pub workers: usize,
    pub cache_tokens: u64,
    pub token_time: Duration,
}

/// The processes and workers of one run.
pub(crate) struct Fleet {
    /// The oracle has a proxy for each prefill worker, in the same order.
    pub proxies: Vec<Proxy>,
    pub prefill: Vec<Sim>,
    _decode: Vec<Sim>,
    _cgroup: Option<Cgroup>,
}

impl Contender {
    pub(crate) fn name(self) -> String {
        let value = self.to_possible_value().expect("none is skipped");
        value.get_name().to_owned()
    }

    /// Daemons that have only hints can at best know what one daemon without events knows.
    pub(crate) fn yardstick(self) -> Self {
        match self {
            Self::Eight | Self::EightHints => Self::One,
            _ => Self::Oracle,
        }
    }

    fn has_events(self) -> bool {
        matches!(
            self,
            Self::AtOnce | Self::OneEvents | Self::EightHintsEvents | Self::VllmKvAware
        )
    }

    fn has_hints(self) -> bool {
        matches!(self, Self::EightHints | Self::EightHintsEvents)
    }

    /// The workers and further flags of each proxy.
    fn proxy_flags(self, layout: &Layout) -> Vec<String> {
        let (prefill, decode) = layout.0.split_at(layout.0.len() - DECODE_WORKERS);
        let urls = layout.urls();
        match self {
            Self::Oracle => prefill
                .chunks(1)
                .map(|own| Layout([own, decode].concat()).urls())
                .collect(),
            Self::AtOnce => vec![urls + " --place-at-once"],
            Self::One | Self::OneEvents => vec![urls],
            Self::Eight => vec![urls; DAEMONS.into()],
            Self::EightHints | Self::EightHintsEvents => {
                let each = hints::peer_flags(DAEMONS).into_iter();
                each.map(|peers| format!("{urls} {peers}")).collect()
            }
            Self::VllmCacheAware => vec![urls + " --policy cache_aware"],
            Self::VllmPrograms => {
                // It keeps sessions within decode's capacity, so that is given as what prefill can cache.
                let capacity = prefill
                    .iter()
                    .map(|config| config.cache_tokens)
                    .sum::<u64>()
                    / decode.len() as u64;
                let config = serde_json::json!({
                    "program_scheduling_enable_key": "auto", "token_capacity_per_dp_rank": capacity, "global_queue": true,
                    "enable_batch_gain_admission": false, "max_active_programs_per_target": 64, "metrics_interval_seconds": 0.05,
                    "pd": {"max_prefill_requests_per_target": 4},
                });
                vec![format!(
                    "{urls} --policy cache_aware --enable-program-scheduling --program-scheduling-config-json {config}"
                )]
            }
            Self::VllmKvAware => {
                let mut flags = urls + " --policy kv_aware";
                for config in prefill {
                    let (address, port) = (config.address(), config.kv_events_port);
                    flags += &format!(" --pd-kv-events http://{address}=tcp://127.0.0.1:{port}");
                }
                vec![flags]
            }
            Self::LeastLoaded => vec![urls + " --policy least_loaded"],
            Self::RoundRobin => vec![urls + " --policy round_robin"],
        }
    }

    /// Returns once every proxy has its workers, its peers and its events.
    pub(crate) async fn start(self, prefill: Prefill, ours: &Subject, theirs: &Subject) -> Fleet {
        let flags = format!(
            "--cache-tokens {} --token-us {} {}",
            prefill.cache_tokens,
            prefill.token_time.as_secs_f64() * 1e6,
            if self.has_events() { "--kv-events" } else { "" },
        );
        let layout = Layout::new(
            Mode::NixlPull,
            &vec![&*flags; prefill.workers],
            // Decode would compute prompts in no time, so it must not seem to have any cached.
            &["--step-ms 10 --no-prefix-caching"; DECODE_WORKERS],
        )
        .without_records();
        let is_ours = !matches!(
            self,
            Self::VllmCacheAware | Self::VllmPrograms | Self::VllmKvAware
        );
        let (subject, each) = (
            if is_ours { ours } else { theirs },
            self.proxy_flags(&layout),
        );
        let ((prefill, decode), cgroup) = (layout.start(Ports::free()), Cgroup::new().ok());
        let mut proxies = Vec::new();
        for flags in each {
            let flags = format!("--vllm-pd-disaggregation --kv-connector nixl {flags}");
            let proxy = subject.spawn(cgroup.as_ref(), Ports::free(), &flags);
            proxy.until_all_healthy().await;
            proxies.push(proxy);
        }
        for proxy in proxies.iter().filter(|_| is_ours) {
            if self.has_hints() {
                let others = f64::from(DAEMONS - 1);
                proxy.until_metric("pdproxy_peers_connected", others).await;
            }
            if self.has_events() {
                let ranks = prefill.len() as f64;
                proxy
                    .until_metric("pdproxy_kv_event_sources_connected", ranks)
                    .await;
            }
        }
        for sim in prefill.iter().filter(|_| self.has_events()) {
            eventually("every proxy has subscribed", async || {
                sim.observed().kv_subscribers.get() >= proxies.len() as u64
            })
            .await;
        }
        Fleet {
            proxies,
            prefill,
            _decode: decode,
            _cgroup: cgroup,
        }
    }
}
