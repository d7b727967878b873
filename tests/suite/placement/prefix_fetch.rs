//! Prefill fetches a prefix from the worker that has it.

use std::cell::Cell;

use crate::support::*;

const FETCHES: &str = "pdproxy_prefix_fetches_total";
/// It has room for one conversation.
const PREFILL: &str = "--cache-tokens 6000 --token-us 100";
const TOKENS: usize = 4000;

struct Fleet {
    cluster: Cluster,
    topics: Cell<u64>,
}

/// A longer prompt on the same topic begins with a shorter one.
fn body(api: Api, topic: u64, tokens: usize) -> Value {
    let mut rng = fastrand::Rng::with_seed(topic);
    let prompt: String = (0..4 * tokens).map(|_| rng.lowercase()).collect();
    request_body(api, &prompt, 5, true)
}

impl Fleet {
    /// Prefill's speed has been measured when this returns.
    async fn start(mode: Mode, prefill: &str, decode: &str, flags: &str) -> Self {
        let (prefill, decode) = (format!("{PREFILL} {prefill}"), format!("{CACHE} {decode}"));
        let cluster = routed(mode, &[&prefill], &[&decode], flags).await;
        let fleet = Self {
            cluster,
            topics: Cell::new(0),
        };
        for _ in 0..9 {
            fleet.begin_topic(Api::Completions, 1000).await;
        }
        fleet
    }

    async fn begin_topic(&self, api: Api, tokens: usize) -> u64 {
        let topic = self.topics.replace(self.topics.get() + 1);
        self.send("a", api, topic, tokens).await;
        topic
    }

    /// The key matters only with a tenants file.
    async fn send(&self, key: &str, api: Api, topic: u64, tokens: usize) {
        let (line, body) = (format!("POST {}", api.path()), body(api, topic, tokens));
        let reply = self
            .cluster
            .proxy
            .send(&line, &[("x-api-key", key)], body.to_string())
            .await;
        assert_eq!(reply.generated().await.text, expected_text(api, &body, 5));
    }

    /// The next turn of a conversation that prefill has evicted, and decode has not.
    async fn evicted_turn(&self, api: Api) -> Value {
        let topic = self.begin_topic(api, TOKENS).await;
        self.begin_topic(api, 6000).await;
        body(api, topic, TOKENS + 50)
    }

    async fn fetches(&self, labels: &str) -> f64 {
        self.cluster
            .proxy
            .metric(&format!("{FETCHES} {labels}"))
            .await
    }

    fn computed(&self) -> u64 {
        let workers = self.cluster.workers();
        workers
            .map(|sim| sim.observed().tokens_computed.get())
            .sum()
    }
}

#[tokio::test]
async fn a_prefix_that_only_decode_has_is_served_with_little_of_it_computed() {
    for (api, flags) in [
        (Api::Completions, ""),
        (Api::Chat, ""),
        (Api::Completions, "--pass-prompt-ids-from 1"),
        (Api::Chat, "--pass-prompt-ids-from 1"),
    ] {
        let fleet = Fleet::start(Mode::NixlPull, "--kv-both", "", flags).await;
        let cluster = &fleet.cluster;
        // On a busy machine, a fetch can take longer than it would save.
        eventually("a fetch succeeds", async || {
            let turn = with(
                fleet.evicted_turn(api).await,
                json!({"stream_options": {"include_usage": true}}),
            );
            let before = fleet.computed();
            let reply = cluster.proxy.post(api.path(), &turn).await;
            let (has_fetched, answer) = (
                placed(&reply, "prefill").1 == "fetch",
                reply.generated().await,
            );
            assert_eq!(answer.text, expected_text(api, &turn, 5));
            if has_fetched {
                assert!(fleet.computed() - before < TOKENS as u64 / 10);
                let usage = &answer.parts.last().unwrap()["usage"];
                assert!(
                    usage["prompt_tokens_details"]["cached_tokens"].as_u64()
                        > Some(TOKENS as u64 * 9 / 10)
                );
            }
            has_fetched
        })
        .await;
        assert_eq!(fleet.fetches("source=decode result=ok").await, 1.0);
        cluster.until_settled().await;
    }
}

#[tokio::test]
async fn a_fetch_that_goes_wrong_costs_no_answer_no_block_and_no_workers_place() {
    let cases = [
        (Role::Decode, Fault::InternalError, "failed"),
        (Role::Decode, Fault::NoParams, "failed"),
        (Role::Decode, Fault::Reset, "failed"),
        (Role::Decode, Fault::StallBeforeHeaders, "timed_out"),
        (Role::Prefill, Fault::ErrorBeforeOutput, "failed"),
    ];
    // A leg that fails before its engine has it leaves the source's blocks to their lease.
    let fleet = Fleet::start(
        Mode::NixlPull,
        "--kv-both",
        "--defer-timeout-ms 4000",
        "--cb-failure-threshold 1",
    )
    .await;
    let cluster = &fleet.cluster;
    for (role, fault, result) in cases {
        let (turn, labels) = (
            fleet.evicted_turn(Api::Chat).await,
            format!("result={result}"),
        );
        let before = (fleet.fetches("").await, fleet.fetches("result=ok").await);
        cluster
            .workers()
            .find(|sim| sim.config.role == role)
            .unwrap()
            .fail_once(fault);
        right_answer(&cluster.proxy, Api::Chat, &turn, 5).await;
        assert_eq!(
            (
                fleet.fetches("").await - 1.0,
                fleet.fetches("result=ok").await
            ),
            before,
            "{fault:?}"
        );
        assert!(fleet.fetches(&labels).await > 0.0, "{fault:?}");
        cluster.until_settled().await;
    }
    assert_eq!(
        cluster.proxy.metric("pdproxy_worker_ejections_total").await,
        0.0
    );
    assert_eq!(cluster.proxy.metric("pdproxy_retries_total").await, 0.0);
}

#[tokio::test]
async fn a_client_that_leaves_during_a_fetch_leaves_no_block_held() {
    let fleet = Fleet::start(Mode::NixlPull, "--kv-both", "--answer-ms 100", "").await;
    let (turn, cluster) = (fleet.evicted_turn(Api::Chat).await, &fleet.cluster);
    let source = &cluster.decode[0];
    let before = legs(source).len();
    tokio::select! {
        biased;
        () = until_legs(source, before + 1) => {}
        _ = cluster.proxy.post(Api::Chat.path(), &turn) => {}
    }
    assert_eq!(legs(source)[before].json()["truncation_side"], "right");
    cluster.until_settled().await;
    assert_eq!(source.observed().expired_holds.get(), 0);
}

#[tokio::test]
async fn nothing_is_fetched_unless_it_is_known_to_be_safe() {
    let fleets = [
        (Mode::NixlPull, "", "", ""),
        (Mode::NixlPull, "--kv-both", "", "--no-prefix-fetch"),
        (Mode::NixlPull, "--kv-both", "", "--place-at-once"),
        (Mode::NixlPull, "--kv-both --hybrid", "--hybrid", ""),
        (Mode::NixlPull, "--kv-both --rust-frontend", "", ""),
        (Mode::NixlPush, "--kv-both", "", ""),
        (Mode::Mooncake, "--kv-both", "", ""),
        (Mode::Read, "--kv-both", "", ""),
    ];
    for (mode, prefill, decode, flags) in fleets {
        let fleet = Fleet::start(mode, prefill, decode, flags).await;
        let turn = fleet.evicted_turn(Api::Completions).await;
        right_answer(&fleet.cluster.proxy, Api::Completions, &turn, 5).await;
        assert_eq!(fleet.fetches("").await, 0.0, "{mode:?} {prefill} {flags}");
    }

    let fleet = Fleet::start(Mode::NixlPull, "--kv-both", "", "").await;
    let requests = [
        (Api::Messages, json!({})),
        (Api::Responses, json!({})),
        (Api::Chat, json!({"truncate_prompt_tokens": 100_000})),
        (Api::Chat, json!({"cache_salt": "another"})),
    ];
    for (api, more) in requests {
        let turn = with(fleet.evicted_turn(api).await, more);
        right_answer(&fleet.cluster.proxy, api, &turn, 5).await;
        assert_eq!(fleet.fetches("").await, 0.0, "{api:?}");
    }
}

#[tokio::test]
async fn a_tenant_fetches_only_within_its_own_salt() {
    let file = file_with("[tenants.a]\nkeys = ['a']\n[tenants.b]\nkeys = ['b']");
    let flags = format!("--tenants-file {} ", file.path().display());
    let fleet = Fleet::start(Mode::NixlPull, "--kv-both", "", &flags).await;
    let send = async |key, tokens| {
        fleet.send(key, Api::Completions, 1000, tokens).await;
        let salt = last_leg(&fleet.cluster.decode[0]).json()["cache_salt"].take();
        fleet.begin_topic(Api::Completions, 6000).await;
        salt
    };
    let salt = send("a", TOKENS).await;
    assert_ne!(send("b", TOKENS + 50).await, salt);
    assert_eq!(fleet.fetches("").await, 0.0);
    send("a", TOKENS + 50).await;
    let all = fleet.cluster.workers().flat_map(legs).map(|leg| leg.json());
    let salts: Vec<_> = all
        .filter(|leg| leg["truncation_side"] == "right")
        .map(|mut leg| leg["cache_salt"].take())
        .collect();
    assert!(
        !salts.is_empty() && salts.iter().all(|used| *used == salt),
        "{salts:?}"
    );
}
