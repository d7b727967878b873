//! Where requests go by load, session and policy, as the routing headers show it.

use std::collections::HashSet;

use crate::support::*;

fn slot_of(sim: &Sim) -> String {
    format!("{}@0", sim.config.address())
}

#[tokio::test]
async fn traffic_from_elsewhere_counts_and_stops_counting() {
    let slow = "--step-ms 50";
    let cluster = routed(
        Mode::NixlPull,
        &[""],
        &[slow, slow],
        "--load-check-interval-secs 0.05",
    )
    .await;
    let [busy, idle] = &cluster.decode[..] else {
        unreachable!()
    };
    let endless = request_body(Api::Completions, "direct", 1_000_000, true).to_string();
    let mut stranger = Client::connect(busy.config.address()).await.unwrap();
    let stream = stranger.send(COMPLETIONS, &[], endless).await.unwrap();

    let slots_used = async || {
        until_read_again(busy).await;
        let mut used = HashSet::new();
        for _ in 0..4 {
            let reply = cluster
                .proxy
                .post(
                    "/v1/completions",
                    &request_body(Api::Completions, "a", 1, false),
                )
                .await;
            used.insert(placed(&reply, "decode").0);
        }
        used
    };
    assert_eq!(slots_used().await, [slot_of(idle)].into());
    drop(stream);
    cluster.until_settled().await;
    assert!(slots_used().await.contains(&slot_of(busy)));
}

#[tokio::test]
async fn short_prompts_keep_off_the_workers_that_have_a_long_one() {
    let cluster = routed(
        Mode::Read,
        &["", ""],
        &["--step-ms 50", "--step-ms 50"],
        "--load-check-interval-secs 0",
    )
    .await;
    let (proxy, long) = (
        &cluster.proxy,
        request_body(Api::Completions, &"long ".repeat(80_000), 1_000_000, true),
    );
    let decoding = proxy.post("/v1/completions", &long).await;

    cluster
        .prefill
        .iter()
        .for_each(|sim| sim.fail_once(Fault::StallBeforeHeaders));
    let text = long.to_string().replace("long", "wide");
    let _stalled = raw(
        proxy.ports.clients,
        format!(
            "{COMPLETIONS} HTTP/1.1\r\ncontent-length: {}\r\n\r\n{text}",
            text.len()
        ),
    )
    .await;
    eventually("its prefill has begun", async || {
        cluster
            .prefill
            .iter()
            .any(|sim| sim.observed().running.get() == 1)
    })
    .await;
    cluster.prefill.iter().for_each(Sim::heal);
    let free = cluster
        .prefill
        .iter()
        .find(|sim| sim.observed().running.get() == 0)
        .unwrap();
    for index in 0..6 {
        let body = request_body(Api::Completions, &format!("short {index}"), 5, false);
        assert_eq!(
            prefill_of(&cluster, Api::Completions, &body).await.0,
            slot_of(free)
        );
    }

    drop(_stalled);
    proxy.until_metric("pdproxy_inflight_requests", 1.0).await;
    let mut open = Vec::new();
    for _ in 0..6 {
        let reply = proxy
            .post(
                "/v1/completions",
                &request_body(Api::Completions, "short", 1_000_000, true),
            )
            .await;
        assert_ne!(placed(&reply, "decode").0, placed(&decoding, "decode").0);
        open.push(reply);
    }
}

#[tokio::test]
async fn sessions_come_from_headers_or_the_body_and_can_be_finished() {
    for policy in ["consistent_hash", "rendezvous_hash", "sticky_least_loaded"] {
        let cluster = routed(
            Mode::Read,
            &["--dp 8"],
            &["--dp 8"],
            &format!("--policy {policy}"),
        )
        .await;
        let ask = async |headers: &[(&str, &str)], member: Option<(&str, Value)>| {
            let mut body = request_body(Api::Chat, &fastrand::u64(..).to_string(), 1, false);
            body.as_object_mut()
                .unwrap()
                .extend(member.map(|(key, value)| (key.to_owned(), value)));
            let reply = cluster
                .proxy
                .send("POST /v1/chat/completions", headers, body.to_string())
                .await;
            [placed(&reply, "prefill"), placed(&reply, "decode")]
        };
        let slots = |placements: [(String, String); 2]| placements.map(|(slot, _)| slot);
        let home = slots(ask(&[("x-session-id", "a b"), ("x-user-id", "other")], None).await);
        for name in [
            "x-claude-code-session-id",
            "x-session-affinity",
            "session-id",
            "session_id",
            "x-user-id",
            "x-tenant-id",
        ] {
            assert_eq!(
                slots(ask(&[(name, "a b")], Some(("user", json!("other")))).await),
                home,
                "{policy} {name}"
            );
        }
        // An id of one request counts only if nothing names a session.
        for name in ["x-correlation-id", "x-request-id", "x-trace-id"] {
            assert_eq!(
                slots(ask(&[(name, "a b")], None).await),
                home,
                "{policy} {name}"
            );
            let named = ask(&[(name, "other")], Some(("prompt_cache_key", json!("a b")))).await;
            assert_eq!(slots(named), home, "{policy} {name}");
        }
        for member in [
            ("session_params", json!({"session_id": "a b"})),
            ("user", json!("a b")),
            ("session_id", json!("a b")),
            ("user_id", json!("a b")),
        ] {
            assert_eq!(slots(ask(&[], Some(member)).await), home, "{policy}");
        }

        let finished = cluster
            .proxy
            .send("POST /finish_session?session_id=a%20b", &[], "")
            .await;
        assert_eq!(
            finished.json().await,
            json!({"status": "ok", "session_id": "a b"})
        );
        let reason = if policy.starts_with("sticky") {
            "new_session"
        } else {
            "hash"
        };
        assert_eq!(
            ask(&[("x-session-id", "a b")], None)
                .await
                .map(|(_, reason)| reason),
            [reason; 2]
        );
        cluster
            .proxy
            .send("POST /finish_session", &[], "")
            .await
            .error(400)
            .await;
    }
}

#[tokio::test]
async fn each_role_can_have_its_own_policy_and_plain_workers_get_cache_aware() {
    let cluster = routed(
        Mode::Read,
        &[""],
        &[""],
        "--policy random --decode-policy power_of_two",
    )
    .await;
    let reply = cluster.complete(true).await;
    assert_eq!(
        [placed(&reply, "prefill").1, placed(&reply, "decode").1],
        ["random", "better_of_two"]
    );

    let layout = Layout(vec![worker(Role::Regular, Mode::NixlPull, "")]);
    let plain = Cluster::launch(binary_with_default_policies(), layout, "--routing-headers")
        .await
        .ready()
        .await;
    let reply = plain.complete(true).await;
    assert_eq!(
        (
            reply.header("x-pdproxy-prefill"),
            &*placed(&reply, "decode").1
        ),
        (None, "new_prefix")
    );
}

#[tokio::test]
async fn a_short_prompt_goes_to_decode_alone_where_decode_can_do_that() {
    for (version, expected) in [("0.35.0", "short_prompt"), ("0.26.0", "new_prefix")] {
        let release = format!("--vllm-version {version}");
        let cluster = routed(
            Mode::Read,
            &[&release],
            &[&release],
            "--min-prefill-tokens 100",
        )
        .await;
        for (words, reason) in [(99, expected), (100, "new_prefix")] {
            let body = request_body(
                Api::Completions,
                &format!("{words:03} ").repeat(words),
                5,
                true,
            );
            assert_eq!(
                prefill_of(&cluster, Api::Completions, &body).await.1,
                reason
            );
        }
        let alone = cluster
            .proxy
            .metric("pdproxy_decode_only_total reason=short_prompt")
            .await;
        assert_eq!(leg_count(&cluster.prefill), 2 - alone as usize);
    }
}

#[tokio::test]
async fn with_the_fallback_decode_serves_from_the_moment_that_prefill_dies() {
    let mut cluster = routed(Mode::Write, &[""], &[""], "--decode-fallback").await;
    let body = request_body(Api::Chat, "hello", 5, true);
    let alone = ("none".to_owned(), "no_prefill".to_owned());
    cluster.prefill[0].kill();
    assert_eq!(prefill_of(&cluster, Api::Chat, &body).await, alone);
    until_state(&cluster.proxy, &cluster.prefill[0], "down").await;
    assert_eq!(cluster.proxy.get("/readiness").await.status, 200);
    assert_eq!(prefill_of(&cluster, Api::Chat, &body).await, alone);

    cluster.prefill[0].restart().unwrap();
    cluster.until_all_serve().await;
    assert_eq!(
        prefill_of(&cluster, Api::Chat, &body).await.0,
        slot_of(&cluster.prefill[0])
    );
}

#[tokio::test]
async fn the_access_log_names_slots_reasons_and_phases_and_headers_are_off_by_default() {
    let cluster = pair(Mode::Read, "--access-log --log-level error").await;
    let body = request_body(Api::Chat, "a secret prompt", 5, true).to_string();
    let reply = cluster
        .proxy
        .send(
            "POST /v1/chat/completions",
            &[("x-request-id", "a\" status=500")],
            body,
        )
        .await;
    assert_eq!(
        reply
            .header("x-pdproxy-prefill")
            .or(reply.header("x-pdproxy-decode")),
        None
    );
    reply.text().await;
    cluster.proxy.process.logs("total_ms=").await;
    let log = cluster.proxy.process.log();
    let [prefill, decode] = [&cluster.prefill[0], &cluster.decode[0]].map(slot_of);
    let expected = format!(
        r#"client_id="a\" status=500" peer=127.0.0.1 route="/v1/chat/completions" status=200 outcome="ok" attempts=1 prefill="{prefill}; reason=turn; cached=0" decode="{decode}; reason=turn; cached=0" queue_ms="#
    );
    for part in [&*expected, " prefill_ms=", " handoff_ms=", " decode_ms="] {
        assert!(log.contains(part), "{part} in {log}");
    }
    assert!(!log.contains("secret") && !log.contains("retry_ms"));
}
