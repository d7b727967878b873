//! These flags select and tune the policies that choose a slot, which is one DP rank of one worker,
//! for each leg of a request.

use std::time::Duration;

use clap::{Args, ValueEnum};
use hyper::http::uri::PathAndQuery;

use super::kv_events::KvEvents;
use crate::{
    config::{
        seconds,
        values::{
            at_least_one, count_or_off, fraction, multiplier, positive_milliseconds,
            positive_seconds, size_from,
        },
    },
    net::parse_path_prefix,
    role::Role,
};

#[derive(Clone, Debug, Args)]
pub(crate) struct Routing {
    /// How a worker and DP rank are chosen for each leg [default: cache_aware, and least_loaded for decode]
    #[arg(long, ignore_case = true)]
    pub policy: Option<PolicyName>,
    /// Overrides --policy for prefill legs
    #[arg(long, value_name = "POLICY", ignore_case = true)]
    prefill_policy: Option<PolicyName>,
    /// Overrides --policy for decode legs
    #[arg(long, value_name = "POLICY", ignore_case = true)]
    decode_policy: Option<PolicyName>,
    /// cache_aware ignores a cached prefix that is less than this share of the prompt
    #[arg(long, value_name = "SHARE", default_value = "0.3", value_parser = fraction)]
    pub cache_threshold: f64,
    /// cache_aware takes the emptiest slot if its first choice has this many more requests, and also exceeds --balance-rel-threshold
    #[arg(long, value_name = "N", default_value_t = 64)]
    pub balance_abs_threshold: u32,
    /// cache_aware takes the emptiest slot if its first choice has this many times as many requests, and also exceeds --balance-abs-threshold
    #[arg(long, value_name = "FACTOR", default_value = "1.5", value_parser = multiplier)]
    pub balance_rel_threshold: f64,
    /// Maximum amount of prompt text that one slot is assumed to have cached; a smaller cache size in the worker's /metrics overrides it
    #[arg(long, value_name = "BYTES", default_value_t = 32 << 20, value_parser = |text: &str| size_from::<u64>(0, text))]
    pub max_tree_size: u64,
    /// Memory for cache_aware's index of prefixes
    #[arg(long, value_name = "BYTES", default_value_t = 16 << 20, value_parser = |text: &str| size_from::<u32>(4096, text))]
    pub prefix_index_bytes: u32,
    /// How long the slot and the group of a session that sends nothing are remembered
    #[arg(id = "session-idle-secs", long, value_name = "SECS", default_value = "7200", value_parser = positive_seconds,
        env = "VLLM_ROUTER_SLL_SESSION_EXPIRATION_IN_S")]
    pub session_idle: Duration,
    /// Time between readings of a worker's /metrics; with 0, they are read only when it comes up, fails a leg or is drained
    #[arg(id = "load-check-interval-secs", long, value_name = "SECS", default_value = "1", value_parser = seconds)]
    pub load_check_interval: Duration,
    /// Time over which a worker that joins a busy fleet is brought up to its full share of requests
    #[arg(id = "warm-up-secs", long, value_name = "SECS", default_value = "30", value_parser = seconds)]
    pub warm_up: Duration,
    /// Let a decode worker serve a request alone if it is estimated to lack fewer of the prompt's tokens than this
    #[arg(long, value_name = "N", default_value_t = 0)]
    pub min_prefill_tokens: u64,
    /// With serial legs, give decode the token ids of a prompt of this many tokens or more, so that it need not tokenize it again; or `off`
    #[arg(long, value_name = "N", default_value = "16384", value_parser = count_or_off)]
    pub pass_prompt_ids_from: u64,
    /// Send every request to the workers as it arrives, with no scheduling
    #[arg(long)]
    pub place_at_once: bool,

    /// Never have a NIXL worker fetch a prefix, or a moved stream's KV, from another worker that has it
    #[arg(long)]
    pub no_prefix_fetch: bool,

    /// Send a stream's first token as soon as prefill has it, and have decode go on from that
    #[arg(long)]
    pub early_first_token: bool,
    /// A first token is on time within this long [default: learned, as a mean prompt's time plus twice the request's own]
    #[arg(id = "ttft-target-ms", long, value_name = "MS", value_parser = positive_milliseconds)]
    pub ttft_target: Option<Duration>,
    /// Give decode no more sequences than keep the mean time between a stream's tokens within this [default: none]
    #[arg(id = "itl-target-ms", long, value_name = "MS", value_parser = positive_milliseconds)]
    pub itl_target: Option<Duration>,
    /// Hold a request while every slot that suits it has this many prompt tokens to compute, and refuse it beyond --queue-size or --queue-timeout-secs [default: learned, and none is refused]
    #[arg(long, value_name = "N", value_parser = at_least_one)]
    pub max_prefill_backlog_tokens: Option<u32>,
    /// While no prefill worker is healthy, let decode workers serve requests alone instead of answering 503
    #[arg(long)]
    pub decode_fallback: bool,
    /// Send requests at or below these paths whole to one worker, unless the proxy has the route itself
    #[arg(long, value_name = "PREFIX", num_args = 1.., value_parser = pass_prefix)]
    pub pass_route: Vec<PathAndQuery>,
    /// Say in response headers which slots served a request, and why
    #[arg(long)]
    pub routing_headers: bool,
    #[command(flatten)]
    pub kv_events: KvEvents,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
#[value(rename_all = "snake_case")]
pub(crate) enum PolicyName {
    #[value(aliases = ["cache-aware", "kv_aware", "kv-aware"])]
    CacheAware,
    #[value(alias = "least-loaded")]
    LeastLoaded,
    #[value(alias = "round-robin")]
    RoundRobin,
    Random,
    #[value(alias = "power-of-two")]
    PowerOfTwo,
    #[value(aliases = ["consistent-hash", "consistent_hashing"])]
    ConsistentHash,
    #[value(alias = "rendezvous-hash")]
    RendezvousHash,
    #[value(aliases = ["sticky-least-loaded", "manual"])]
    StickyLeastLoaded,
}

fn pass_prefix(text: &str) -> Result<PathAndQuery, String> {
    match text {
        "/" => Err("it would give clients every route of the workers: name each prefix".into()),
        _ => parse_path_prefix(text).map_err(|problem| format!("it {problem}")),
    }
}

impl Routing {
    pub fn policy(&self, role: Role) -> PolicyName {
        let (for_role, default) = match role {
            Role::Prefill => (self.prefill_policy, PolicyName::CacheAware),
            Role::Decode => (self.decode_policy, PolicyName::LeastLoaded),
            Role::Regular => (None, PolicyName::CacheAware),
        };
        for_role.or(self.policy).unwrap_or(default)
    }

    /// Whether decode's policy was left for the proxy to choose.
    pub fn has_default_decode_policy(&self) -> bool {
        self.decode_policy.or(self.policy).is_none()
    }

    /// Whether KV events would change any decision about this role's slots.
    pub fn uses_kv_events(&self, role: Role) -> bool {
        let decode_uses_them = self.has_default_decode_policy() || self.min_prefill_tokens > 0;
        !self.kv_events.no_kv_events
            && (self.policy(role) == PolicyName::CacheAware
                || (role == Role::Decode && decode_uses_them))
    }

    pub fn checks_load(&self) -> bool {
        !self.load_check_interval.is_zero()
    }

    /// Returns `None` if the checks are off. They are rare if they only serve to find restarts. With
    /// `is_needed`, something other than this role's policy uses their results.
    pub fn load_check_interval(&self, role: Role, is_needed: bool) -> Option<Duration> {
        const FOR_RESTARTS: Duration = Duration::from_secs(5);
        let ignores_load = matches!(
            self.policy(role),
            PolicyName::RoundRobin | PolicyName::Random
        );
        self.checks_load().then(|| {
            if ignores_load && !is_needed {
                self.load_check_interval.max(FOR_RESTARTS)
            } else {
                self.load_check_interval
            }
        })
    }

    /// Returns a warning for each flag that has no effect.
    pub fn check(&self, disaggregated: bool) -> Vec<String> {
        let need_disaggregation = [
            ("--prefill-policy", self.prefill_policy.is_some()),
            ("--decode-policy", self.decode_policy.is_some()),
            ("--min-prefill-tokens", self.min_prefill_tokens > 0),
            ("--decode-fallback", self.decode_fallback),
            ("--early-first-token", self.early_first_token),
            ("--ttft-target-ms", self.ttft_target.is_some()),
            ("--itl-target-ms", self.itl_target.is_some()),
        ];
        let unused = need_disaggregation
            .into_iter()
            .filter(|&(_, given)| given && !disaggregated);
        unused
            .map(|(flag, _)| format!("{flag} has no effect: it needs --vllm-pd-disaggregation"))
            .chain(self.kv_events.check())
            .collect()
    }
}
