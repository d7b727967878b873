//! Routing by what the workers' KV events say that they hold.

use crate::support::*;

/// Room for two of the prompts here, but not for three.
const EVENTS: &str = "--cache-tokens 2500 --kv-events";
const CONNECTED: &str = "pdproxy_kv_event_sources_connected";
const MESSAGES: &str = "pdproxy_kv_event_messages_total";
const GAPS: &str = "pdproxy_kv_event_gaps_total";

async fn start(prefill: &[&str], flags: &str) -> Cluster {
    let flags = format!("--routing-headers --prefill-policy kv_aware {flags}");
    let cluster = cluster(Mode::NixlPull, prefill, &[""], &flags).await;
    until_caught_up(&cluster.proxy, &cluster.prefill).await;
    cluster
}

/// Waits until the proxy follows each of these workers that has events, and has had all their messages.
async fn until_caught_up(proxy: &Proxy, sims: &[Sim]) {
    let publishers = || sims.iter().filter(|sim| sim.config.kv_events);
    let ranks = || publishers().map(|sim| u64::from(sim.config.dp));
    proxy
        .until_metric(CONNECTED, ranks().sum::<u64>() as f64)
        .await;
    eventually("the subscriptions have arrived", async || {
        let mut subscribers = publishers().map(|sim| sim.observed().kv_subscribers.get());
        ranks().all(|ranks| subscribers.next() >= Some(ranks))
    })
    .await;
    let sent: u64 = publishers()
        .map(|sim| sim.observed().kv_messages.get())
        .sum();
    proxy.until_metric(MESSAGES, sent as f64).await;
}

/// About a thousand tokens, and then one more message for each further turn.
fn chat(topic: u64, turns: usize) -> Value {
    let mut rng = fastrand::Rng::with_seed(topic);
    let mut message = |bytes| {
        let content: String = (0..bytes).map(|_| rng.lowercase()).collect();
        json!({"role": "user", "content": content})
    };
    let messages: Vec<_> = (0..turns)
        .map(|turn| message(if turn == 0 { 4000 } else { 400 }))
        .collect();
    json!({"model": "sim", "messages": messages, "max_tokens": 2})
}

/// Sends a chat, and returns the prefill header, the predicted hits and the true ones.
async fn send(proxy: &Proxy, body: &Value) -> (String, u64, u64) {
    let reply = proxy.post("/v1/chat/completions", body).await;
    let placement = reply.header("x-pdproxy-prefill").unwrap().to_owned();
    let predicted = reply
        .header("x-pdproxy-predicted-cached-tokens")
        .unwrap()
        .parse()
        .unwrap();
    let hits = reply.json().await["usage"]["prompt_tokens_details"]["cached_tokens"].as_u64();
    (placement, predicted, hits.unwrap())
}

/// Fills the worker's cache behind the proxy's back.
async fn evict_all(sim: &Sim) {
    let mut client = Client::connect(sim.config.address()).await.unwrap();
    for topic in 100..103 {
        let body = chat(topic, 1).to_string();
        client
            .send("POST /v1/chat/completions", &[], body)
            .await
            .unwrap()
            .text()
            .await;
    }
}

#[tokio::test]
async fn predictions_equal_the_true_hits_on_every_rank_also_after_evictions() {
    let cluster = start(&[&format!("{EVENTS} --dp 2 --kv-chunk-tokens 256")], "").await;
    let mut all_hits = Vec::new();
    for (topic, turns) in (1..4).flat_map(|turns| (0..5).map(move |topic| (topic, turns))) {
        let (placement, predicted, hits) = send(&cluster.proxy, &chat(topic, turns)).await;
        assert_eq!(predicted, hits, "topic {topic}, turn {turns}: {placement}");
        all_hits.push(hits);
        until_caught_up(&cluster.proxy, &cluster.prefill).await;
    }
    let follow_ups = &all_hits[5..];
    assert!(follow_ups.iter().any(|&hits| hits > 0) && follow_ups.iter().any(|&hits| hits < 900));
}

#[tokio::test]
async fn a_daemon_that_starts_late_learns_what_another_placed() {
    let cluster = start(&[EVENTS; 4], "").await;
    let mut placed = Vec::new();
    for topic in 0..2 {
        placed.push(send(&cluster.proxy, &chat(topic, 1)).await.0);
    }
    let layout = Layout(cluster.workers().map(|sim| sim.config.clone()).collect());
    let flags = format!(
        "{} --routing-headers --prefill-policy cache_aware",
        layout.flags()
    );
    let late = proxy(&flags).await;
    late.until_all_healthy().await;
    until_caught_up(&late, &cluster.prefill).await;
    for (topic, first) in (0..).zip(placed) {
        let (placement, predicted, hits) = send(&late, &chat(topic, 2)).await;
        assert_eq!(placement.split(';').next(), first.split(';').next());
        assert!(predicted == hits && hits > 900, "{placement}");
    }
}

#[tokio::test]
async fn a_successor_inherits_what_the_worker_can_no_longer_replay() {
    let mut cluster = start(&[&format!("{EVENTS} --kv-replay-steps 0")], "").await;
    send(&cluster.proxy, &chat(0, 1)).await;
    until_caught_up(&cluster.proxy, &cluster.prefill).await;
    let layout = Layout(cluster.workers().map(|sim| sim.config.clone()).collect());
    let flags = "--routing-headers --prefill-policy cache_aware --takeover";
    let flags = format!("{} {flags}", layout.flags());
    let successor = Proxy::spawn(binary(), cluster.proxy.ports, &flags);
    assert!(cluster.proxy.process.exit().await.success());
    let (placement, _, hits) = send(&successor, &chat(0, 2)).await;
    assert!(
        placement.contains("cached_prefix") && hits > 900,
        "{placement}"
    );
}

#[tokio::test]
async fn missed_events_are_replayed_and_without_replay_nothing_stale_is_believed() {
    for (replay, gaps) in [("", 0.0), ("--kv-replay-steps 0", 1.0)] {
        let cluster = start(&[&format!("{EVENTS} {replay}")], "").await;
        let (proxy, prefill) = (&cluster.proxy, &cluster.prefill[0]);
        send(proxy, &chat(0, 1)).await;
        until_caught_up(proxy, &cluster.prefill).await;
        prefill.fail(Fault::DropEvents).await;
        evict_all(prefill).await;
        let before = proxy.metric(MESSAGES).await;
        prefill.heal();
        send(proxy, &chat(1, 1)).await;
        match gaps {
            0.0 => until_caught_up(proxy, &cluster.prefill).await,
            _ => proxy.until_metric(MESSAGES, before + 1.0).await,
        }
        assert_eq!(proxy.metric(GAPS).await, gaps);
        let (_, predicted, hits) = send(proxy, &chat(0, 2)).await;
        assert_eq!((predicted, hits), (0, 0), "{replay}");
    }
}

#[tokio::test]
async fn a_restarted_worker_is_followed_again_from_an_empty_cache() {
    let mut cluster = start(&[EVENTS], "").await;
    send(&cluster.proxy, &chat(0, 1)).await;
    until_caught_up(&cluster.proxy, &cluster.prefill).await;
    cluster.prefill[0].kill();
    cluster.proxy.until_metric(CONNECTED, 0.0).await;
    until_state(&cluster.proxy, &cluster.prefill[0], "down").await;
    cluster.prefill[0].restart().unwrap();
    cluster.until_all_serve().await;
    for turns in 2..4 {
        until_caught_up(&cluster.proxy, &cluster.prefill).await;
        let (_, predicted, hits) = send(&cluster.proxy, &chat(0, turns)).await;
        assert_eq!((predicted, hits > 0), (hits, turns == 3));
    }
}

#[tokio::test]
async fn only_a_worker_with_events_gets_the_tag_and_the_clients_session_still_routes() {
    let layout = Layout::new(Mode::NixlPull, &[EVENTS], &["", ""]);
    let flags = "--prefill-policy cache_aware --decode-policy sticky_least_loaded";
    let cluster = Cluster::launch(binary(), layout, flags).await.ready().await;
    until_caught_up(&cluster.proxy, &cluster.prefill).await;
    for topic in 0..4 {
        let mut body = chat(topic, 1);
        body["session_id"] = "in-body".into();
        body["vllm_xargs"] = json!({"kv_cache_report_mode": "full", "own": 1});
        let session = [("x-session-id", "alice")];
        let reply = cluster
            .proxy
            .send("POST /v1/chat/completions", &session, body.to_string());
        reply.await.generated().await;
    }
    let tagged = last_leg(&cluster.prefill[0]);
    assert!(tagged.header("x-session-id").unwrap().starts_with("pdp1-"));
    assert_eq!(tagged.json().get("session_id"), None);
    assert_eq!(tagged.json()["vllm_xargs"], json!({"own": 1}));
    let decode = cluster.decode.iter().find(|sim| legs(sim).len() == 4);
    let plain = last_leg(decode.expect("the session stays on one worker"));
    assert_eq!(plain.header("x-session-id"), Some("alice"));
    assert_eq!(plain.json()["session_id"], "in-body");
}

#[tokio::test]
async fn vllm_routers_flags_name_the_sources_of_a_worker_that_does_not() {
    let layout = Layout::new(
        Mode::NixlPull,
        &[&format!("{EVENTS} --vllm-version 0.30.0")],
        &[""],
    );
    let sim = &layout.0[0];
    let source = |port| format!("http://{}=tcp://{}:{port}", sim.address(), sim.host);
    let flags = format!(
        "--routing-headers --prefill-policy kv_aware --pd-kv-events {} --kv-event-replay-source {}",
        source(sim.kv_events_port),
        source(sim.kv_replay_port),
    );
    let cluster = Cluster::launch(binary(), layout, &flags)
        .await
        .ready()
        .await;
    until_caught_up(&cluster.proxy, &cluster.prefill).await;
    send(&cluster.proxy, &chat(0, 1)).await;
    evict_all(&cluster.prefill[0]).await;
    until_caught_up(&cluster.proxy, &cluster.prefill).await;
    assert_eq!(send(&cluster.proxy, &chat(0, 2)).await.1, 0);
    assert!(cluster.prefill[0].observed().kv_replays.get() > 0);
}

#[tokio::test]
async fn workers_without_events_keep_the_estimate_in_the_same_fleet() {
    let cluster = start(
        &["--cache-tokens 100000 --kv-events", "--cache-tokens 100000"],
        "",
    )
    .await;
    let mut topic = 0;
    while cluster.prefill.iter().any(|sim| legs(sim).is_empty()) {
        send(&cluster.proxy, &chat(topic, 1)).await;
        topic += 1;
    }
    for topic in 0..topic {
        let (placement, _, hits) = send(&cluster.proxy, &chat(topic, 2)).await;
        assert!(
            placement.contains("cached_prefix") && hits > 900,
            "{placement}"
        );
    }
}

#[tokio::test]
async fn a_rank_that_does_not_fit_into_memory_is_named_and_keeps_serving() {
    let cluster = start(&[EVENTS], "--kv-events-bytes 1000").await;
    send(&cluster.proxy, &chat(0, 1)).await;
    cluster
        .proxy
        .process
        .logs("do not fit into --kv-events-bytes")
        .await;
    let (placement, ..) = send(&cluster.proxy, &chat(0, 2)).await;
    assert!(placement.contains("cached_prefix"), "{placement}");
}
