//! Declares every Prometheus series, with its help text. No label takes its value from a client.

use metrics::{counter, describe_counter, describe_gauge, describe_histogram};
use metrics_exporter_prometheus::{BuildError, Matcher, PrometheusBuilder, PrometheusHandle};

use crate::{
    body::{DecodeOnlyReason, NotEarly, Unresumable, labelled},
    error::Fault,
    role::Role,
};

macro_rules! series {
    ($($describe:ident $constant:ident = $name:literal, $help:literal;)*) => {
        $(pub(crate) const $constant: &str = $name;)*

        /// Gives the current recorder the help texts.
        pub(crate) fn describe() {
            $($describe!($name, $help);)*
        }
    };
}

series! {
    describe_counter REQUESTS = "pdproxy_requests_total",
        "Requests that have ended, by route and outcome.";
    describe_histogram REQUEST_DURATION = "pdproxy_request_duration_seconds",
        "Time from a request's head to the end of its response.";
    describe_histogram PREFILL_DURATION = "pdproxy_prefill_duration_seconds",
        "Time from sending a prefill leg to its answer.";
    describe_histogram FIRST_TOKEN = "pdproxy_time_to_first_token_seconds",
        "Time from a request's head to its stream's first output.";
    describe_histogram SECOND_TOKEN = "pdproxy_time_to_second_token_seconds",
        "Time from a request's head to decode's first output, for streams that began with prefill's token.";
    describe_counter EARLY_TOKENS = "pdproxy_early_first_tokens_total",
        "Streams under --early-first-token, by whether they began with prefill's token or why not.";
    describe_histogram FIRST_TOKEN_PHASE = "pdproxy_first_token_phase_seconds",
        "Where that time went, by phase.";
    describe_gauge OLDEST_WAITING = "pdproxy_oldest_waiting_request_seconds",
        "Age of the oldest request that has had no response yet, by what it awaits.";
    describe_counter TARGETS = "pdproxy_targets_total",
        "Streams, by whether their first token (ttft) and their mean gap (itl) were on time.";
    describe_counter WAITS = "pdproxy_waits_total",
        "Requests that the scheduler kept waiting, by reason.";
    describe_gauge WAITING = "pdproxy_waiting_requests",
        "Requests that the scheduler keeps waiting now, by model and reason.";
    describe_gauge WORKING_SET = "pdproxy_working_set_tokens",
        "Prompt tokens that are likely to be sent again, and those that wait for room in a cache.";
    describe_gauge PREFIX_CACHES = "pdproxy_prefix_cache_tokens",
        "The size of a model's prefill caches together.";
    describe_gauge READY = "pdproxy_ready",
        "1 while requests can be served.";
    describe_counter PROMPT_TOKENS = "pdproxy_prompt_tokens_total",
        "Estimated prompt tokens, by whether their slot was expected to have them cached.";
    describe_counter PREFILL_CACHED_TOKENS = "pdproxy_prefill_cached_tokens_total",
        "Predicted and actual cache hits of the prefill legs that gave a count.";
    describe_histogram EVENT_GAP = "pdproxy_event_gap_seconds",
        "Time between consecutive events of a stream.";
    describe_counter DECODE_ONLY = "pdproxy_decode_only_total",
        "Requests that decode served without a transfer, by reason.";
    describe_counter PLACEMENTS = "pdproxy_placements_total",
        "Slots chosen for legs, by role and reason.";
    describe_counter PREFIX_FETCHES = "pdproxy_prefix_fetches_total",
        "Times that prefill was to fetch a prefix, by the source's role and by result.";
    describe_histogram PREFIX_FETCH_DURATION = "pdproxy_prefix_fetch_seconds",
        "Time that a request spent on such a fetch.";
    describe_gauge KV_EVENT_SOURCES = "pdproxy_kv_event_sources_connected",
        "DP ranks whose KV events are being followed.";
    describe_counter KV_EVENT_MESSAGES = "pdproxy_kv_event_messages_total",
        "Messages of KV events that were applied.";
    describe_counter KV_EVENT_GAPS = "pdproxy_kv_event_gaps_total",
        "Times that KV events were missed and could not be replayed.";
    describe_counter RETRIES = "pdproxy_retries_total",
        "Attempts after a request's first, by the fault that ended the one before.";
    describe_counter RETRY_BUDGET_EXHAUSTED = "pdproxy_retry_budget_exhausted_total",
        "Retries that were not made because the budget was spent.";
    describe_counter STREAM_RESUMES = "pdproxy_stream_resumes_total",
        "Streams that broke off, by whether they were resumed or why not.";
    describe_counter STREAM_MOVES = "pdproxy_stream_moves_total",
        "Attempts to move a stream off an evacuated worker, by result.";
    describe_histogram STREAM_PAUSE = "pdproxy_stream_pause_seconds",
        "Time from noticing a break, or beginning a move, until the stream went on.";
    describe_counter CLEANUPS = "pdproxy_cleanups_total",
        "Attempts to free the KV blocks of a broken transfer, by action and result.";
    describe_counter CACHES_ABANDONED = "pdproxy_caches_abandoned_total",
        "Times that a decode worker's prefix cache was given up because it might hold wrong KV, by cause.";
    describe_gauge CLEANUPS_PENDING = "pdproxy_cleanups_pending",
        "Broken or abandoned transfers that are still being wound up.";
    describe_gauge BUFFERED_BYTES = "pdproxy_buffered_bytes",
        "Bytes held in memory for requests, as --max-buffered-bytes counts them.";
    describe_gauge QUEUED = "pdproxy_queued_requests",
        "Requests waiting for one of --max-concurrent-requests.";
    describe_counter TENANT_REQUESTS = "pdproxy_tenant_requests_total",
        "A tenant's requests that have ended, by outcome.";
    describe_gauge TENANT_OPEN = "pdproxy_tenant_open_requests",
        "A tenant's requests that run or wait at this daemon.";
    describe_gauge TENANT_QUEUED = "pdproxy_tenant_queued_requests",
        "A tenant's requests that wait for a slot with room.";
    describe_counter TENANT_TOKENS = "pdproxy_tenant_tokens_total",
        "Prompt, cached and output tokens by tenant and model, as workers counted them.";
    describe_counter TENANT_ESTIMATED_TOKENS = "pdproxy_tenant_estimated_tokens_total",
        "The same for requests that ended without a worker's count, as the proxy estimates them.";
    describe_gauge ROLE_UTILIZATION = "pdproxy_role_utilization_ratio",
        "How busy a role's serving workers are for a model, as a moving average.";
    describe_gauge ROLE_WORKERS = "pdproxy_role_serving_workers",
        "Workers of a role that serve a model.";
    describe_gauge ROLE_REQUESTS = "pdproxy_role_requests",
        "Requests that a role is working on or keeps waiting, as a moving average.";
    describe_gauge RELOAD_FAILED = "pdproxy_reload_failed",
        "1 while the latest version of some files cannot be used, so that an older one is in force.";
    describe_gauge TAKEOVER_NEEDED = "pdproxy_takeover_needed",
        "1 while the configuration file has a change that only a takeover can apply.";
    describe_gauge STATE_FILE_FAILED = "pdproxy_state_file_failed",
        "1 if the state file was set aside at the start (read), or while it cannot be saved (write).";
    describe_counter REGISTRATIONS = "pdproxy_registrations_total",
        "Heartbeats that were accepted.";
    describe_counter REGISTRATIONS_REJECTED = "pdproxy_registrations_rejected_total",
        "Heartbeats and registration connections that were refused, by reason.";
    describe_gauge INFLIGHT = "pdproxy_inflight_requests",
        "Legs reserved or running on a worker.";
    describe_gauge WORKER_HEALTHY = "pdproxy_worker_healthy",
        "1 while a worker gets traffic.";
    describe_counter WORKER_FAILURES = "pdproxy_worker_failures_total",
        "Legs that failed on a worker.";
    describe_counter WORKER_EJECTIONS = "pdproxy_worker_ejections_total",
        "Times that a worker was ejected for failed legs.";
    describe_gauge WORKER_STATE = "pdproxy_worker_state",
        "1 for a worker's state, with the kind of fault that caused it.";
    describe_gauge WORKER_WARNINGS = "pdproxy_worker_warnings",
        "Warnings about a worker, such as a port overlap. /workers has their texts.";
    describe_counter WORKER_RESTARTS = "pdproxy_worker_restarts_total",
        "Restarts of this daemon's own workers, by role.";
    describe_gauge WORKER_STALE_PEERS = "pdproxy_worker_stale_peers",
        "Workers that a MoRI-IO worker is kept apart from, because it restarted at its old port.";
    describe_counter PAIR_FAILURES = "pdproxy_pair_failures_total",
        "Transfers between two workers that failed by the fault of either.";
    describe_gauge WORKER_GROUP = "pdproxy_worker_group",
        "1 for a worker's group.";
    describe_gauge GROUP_WEIGHT = "pdproxy_group_weight",
        "The weight that was set for a group.";
    describe_counter GROUP_REQUESTS = "pdproxy_group_requests_total",
        "Requests that have ended, by the group that had their last attempt and by outcome.";
    describe_histogram GROUP_FIRST_TOKEN = "pdproxy_group_time_to_first_token_seconds",
        "Time from a request's head to its stream's first output, by group.";
    describe_gauge SLOT_INFLIGHT = "pdproxy_slot_inflight_requests",
        "Legs reserved or running on a DP rank.";
    describe_gauge SLOT_BACKLOG = "pdproxy_slot_backlog_tokens",
        "Prompt tokens that a DP rank has yet to compute.";
    describe_gauge SLOT_WORK = "pdproxy_slot_work_tokens",
        "The work that policies take a DP rank to have.";
    describe_counter SLOT_LEGS = "pdproxy_slot_legs_total",
        "Legs that were placed on a DP rank.";
    describe_gauge SLOT_FIRST_OUTPUT = "pdproxy_slot_first_output_seconds",
        "Moving average of how long a DP rank's legs waited for their first output.";
    describe_gauge SLOT_KV_USAGE = "pdproxy_slot_kv_usage_ratio",
        "Share of a DP rank's KV blocks in use, as it last reported.";
    describe_gauge DAEMONS = "pdproxy_daemons",
        "Living daemons that share this fleet, this one included.";
    describe_gauge PEERS_CONNECTED = "pdproxy_peers_connected",
        "Other daemons whose hints this one receives.";
    describe_counter PEERS_REFUSED = "pdproxy_peer_connections_refused_total",
        "Connections to --peer-address that were refused or cut off, by reason.";
    describe_counter HINTS_SENT = "pdproxy_hints_sent_total",
        "Hints sent to other daemons, counted once for each of them.";
    describe_counter HINTS_RECEIVED = "pdproxy_hints_received_total",
        "Hints received from other daemons.";
    describe_counter HINTS_DROPPED = "pdproxy_hints_dropped_total",
        "Hints that were not sent because this daemon or a peer could not keep up.";
    describe_counter KUBERNETES_ERRORS = "pdproxy_kubernetes_errors_total",
        "Calls to the API server that failed, by operation.";
    describe_counter LOG_DROPPED = "pdproxy_log_lines_dropped_total",
        "Log lines that were dropped because standard error was not read.";
    describe_counter SPANS_DROPPED = "pdproxy_spans_dropped_total",
        "Spans that did not reach the collector.";
    describe_gauge EBPF_ATTACHED = "pdproxy_ebpf_attached",
        "1 if a kernel program is attached.";
    describe_counter EBPF_PINNED = "pdproxy_ebpf_pinned_connections_total",
        "Client connections that the kernel gave to a shard.";
    describe_counter EBPF_BYTES = "pdproxy_ebpf_worker_bytes_total",
        "TCP payload that a worker acknowledged (tx) or sent (rx).";
    describe_counter EBPF_REDIRECTED = "pdproxy_ebpf_worker_redirected_bytes_total",
        "Bytes from a worker that went from socket to socket.";
    describe_counter EBPF_SEGMENTS = "pdproxy_ebpf_worker_segments_total",
        "TCP segments with payload sent to (tx) or received from (rx) a worker.";
    describe_counter EBPF_RETRANSMITS = "pdproxy_ebpf_worker_retransmits_total",
        "TCP segments sent to a worker again.";
    describe_gauge EBPF_RTT = "pdproxy_ebpf_worker_rtt_seconds",
        "Latest smoothed round-trip time to a worker.";
    describe_counter XDP_PACKETS = "pdproxy_ebpf_xdp_worker_packets_total",
        "Packets from a worker's HTTP port that arrived on the XDP interface.";
    describe_counter XDP_BYTES = "pdproxy_ebpf_xdp_worker_bytes_total",
        "Bytes of those packets, headers included.";
    describe_counter XDP_DROPPED = "pdproxy_ebpf_xdp_dropped_total",
        "SYNs that XDP dropped, by reason.";
    describe_counter PD_REQUESTS = "vllm_router_pd_requests_total",
        "Requests for generated text that got an answer or an error, by route.";
    describe_histogram PD_DURATION = "vllm_router_pd_request_duration_seconds",
        "Time from a request's head to the head of its response.";
    describe_counter PD_ERRORS = "vllm_router_pd_errors_total",
        "Those of the requests that the proxy answered with an error.";
    describe_counter PD_PREFILL_REQUESTS = "vllm_router_pd_prefill_requests_total",
        "Legs sent to a prefill worker.";
    describe_counter PD_DECODE_REQUESTS = "vllm_router_pd_decode_requests_total",
        "Legs sent to a decode worker.";
    describe_counter PD_PREFILL_ERRORS = "vllm_router_pd_prefill_errors_total",
        "Legs that failed on a prefill worker.";
    describe_counter PD_DECODE_ERRORS = "vllm_router_pd_decode_errors_total",
        "Legs that failed on a decode worker.";
    describe_counter ROUTER_REQUESTS = "vllm_router_requests_total",
        "The same as pdproxy_requests_total.";
    describe_counter ROUTER_REQUEST_ERRORS = "vllm_router_request_errors_total",
        "Those of them whose outcome is not ok.";
    describe_histogram ROUTER_REQUEST_DURATION = "vllm_router_request_duration_seconds",
        "The same as pdproxy_request_duration_seconds.";
    describe_histogram ROUTER_GENERATE_DURATION = "vllm_router_generate_duration_seconds",
        "The same, for the routes that generate text.";
    describe_counter ROUTER_RETRIES = "vllm_router_retries_total",
        "The same as pdproxy_retries_total.";
    describe_counter ROUTER_RETRIES_EXHAUSTED = "vllm_router_retries_exhausted_total",
        "The same as pdproxy_retry_budget_exhausted_total.";
    describe_gauge ROUTER_ACTIVE_WORKERS = "vllm_router_active_workers",
        "DP ranks that get traffic.";
    describe_gauge ROUTER_MAX_LOAD = "vllm_router_max_load",
        "The most open legs on any of those.";
    describe_gauge ROUTER_MIN_LOAD = "vllm_router_min_load",
        "The fewest open legs on any of those.";
    describe_gauge ROUTER_WORKER_HEALTH = "vllm_router_worker_health",
        "1 while a worker passes its probes.";
    describe_gauge ROUTER_WORKER_LOAD = "vllm_router_worker_load",
        "Requests that a worker has from anywhere.";
    describe_gauge ROUTER_RUNNING = "vllm_router_running_requests",
        "Legs reserved or running on a worker.";
    describe_gauge ROUTER_BREAKER = "vllm_router_cb_state",
        "1 while a worker is ejected.";
    describe_counter ROUTER_PROCESSED = "vllm_router_processed_requests_total",
        "Legs sent to a worker.";
    describe_counter ROUTER_DECISIONS = "vllm_router_policy_decisions_total",
        "The same, with the policy of its role.";
    describe_gauge PD_PREFILL_TOKENS = "vllm_router_pd_active_prefill_tokens",
        "Prompt tokens that a prefill worker has yet to compute.";
    describe_gauge PD_PREFILL_OCCUPANCY = "vllm_router_pd_prefill_occupancy",
        "Legs reserved or running on a prefill worker.";
    describe_gauge PD_ACTIVE_DECODE = "vllm_router_pd_active_decode_requests",
        "Legs reserved or running on a decode worker.";
}

labelled! {
    /// The results of [`PREFIX_FETCHES`].
    enum FetchResult {
        Ok = "ok",
        SourceComputed = "source_computed",
        TimedOut = "timed_out",
        Failed = "failed",
    }
}

/// The causes of [`CACHES_ABANDONED`].
pub(crate) const LATE_READ: &str = "late_read";
pub(crate) const UNEQUAL_PROMPTS: &str = "unequal_prompts";

const DURATION_BOUNDS: [f64; 20] = [
    0.001, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 10.0, 15.0, 30.0, 60.0, 120.0,
    240.0, 600.0, 1200.0, 1800.0,
];

pub(super) const GAP_BOUNDS_MICROS: [u64; 15] = [
    1_000, 2_500, 5_000, 10_000, 15_000, 20_000, 30_000, 50_000, 75_000, 100_000, 250_000, 500_000,
    1_000_000, 5_000_000, 30_000_000,
];

/// These are vllm-router's buckets, so that queries which name a bucket go on working.
const PD_DURATION_BOUNDS: [f64; 20] = [
    0.001, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 10.0, 15.0, 30.0, 45.0, 60.0,
    90.0, 120.0, 180.0, 240.0,
];

/// Installs the process's recorder.
pub(crate) fn install() -> Result<PrometheusHandle, BuildError> {
    let gap_bounds = GAP_BOUNDS_MICROS.map(|micros| micros as f64 / 1e6);
    let handle = PrometheusBuilder::new()
        .set_buckets(&DURATION_BOUNDS)?
        .set_buckets_for_metric(Matcher::Full(EVENT_GAP.into()), &gap_bounds)?
        .set_buckets_for_metric(Matcher::Full(PD_DURATION.into()), &PD_DURATION_BOUNDS)?
        .install_recorder()?;
    describe();
    export_zeros();
    Ok(handle)
}

/// Prometheus sees no increase in a counter that first appears at 1, so an alert would miss the
/// first event. These therefore start at 0.
fn export_zeros() {
    metrics::gauge!(KV_EVENT_SOURCES).set(0);
    for name in [
        KV_EVENT_GAPS,
        KV_EVENT_MESSAGES,
        REGISTRATIONS,
        RETRY_BUDGET_EXHAUSTED,
        SPANS_DROPPED,
    ] {
        counter!(name).increment(0);
    }
    for fault in Fault::RETRIED_LABELS {
        counter!(RETRIES, "fault" => fault).increment(0);
    }
    for role in Role::ALL {
        counter!(WORKER_RESTARTS, "role" => role.name()).increment(0);
    }
    for name in [STREAM_RESUMES, STREAM_MOVES] {
        for result in Unresumable::ALL
            .map(Unresumable::label)
            .into_iter()
            .chain(["ok"])
        {
            counter!(name, "result" => result).increment(0);
        }
    }
    for (source, result) in [Role::Prefill, Role::Decode]
        .into_iter()
        .flat_map(|role| FetchResult::ALL.map(|result| (role, result)))
    {
        counter!(PREFIX_FETCHES, "source" => source.name(), "result" => result.label())
            .increment(0);
    }
    for result in NotEarly::ALL.map(NotEarly::label).into_iter().chain(["ok"]) {
        counter!(EARLY_TOKENS, "result" => result).increment(0);
    }
    for cause in [LATE_READ, UNEQUAL_PROMPTS] {
        counter!(CACHES_ABANDONED, "cause" => cause).increment(0);
    }
    for reason in DecodeOnlyReason::ALL {
        counter!(DECODE_ONLY, "reason" => reason.label()).increment(0);
    }
}

/// Counts an attempt to resume or to move a stream.
pub(crate) fn count_result(name: &'static str, result: Result<(), Unresumable>) {
    counter!(name, "result" => result.map_or_else(Unresumable::label, |()| "ok")).increment(1);
}

/// Runs `record` against a temporary recorder and renders the result. Nothing outlives the scrape,
/// so the series of departed workers disappear.
pub(crate) fn render_once(record: impl FnOnce()) -> String {
    let recorder = PrometheusBuilder::new().build_recorder();
    metrics::with_local_recorder(&recorder, || {
        describe();
        record();
    });
    recorder.handle().render()
}
