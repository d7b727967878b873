//! Which prefixes the proxy follows, keeps apart and forgets.

use std::collections::HashSet;

use crate::support::*;

fn cached_tokens(cluster: &Cluster) -> u64 {
    cluster
        .prefill
        .iter()
        .map(|sim| sim.observed().tokens_cached.get())
        .sum()
}

#[tokio::test]
async fn a_longer_prompt_follows_its_beginning_in_every_api_and_from_any_shard() {
    let ranks = format!("{CACHE} --dp 4");
    let cluster = routed(Mode::Read, &[&ranks, &ranks], &[""], "").await;
    let mut homes = HashSet::new();
    for (api, topic) in Api::ALL
        .into_iter()
        .flat_map(|api| (0..4).map(move |topic| (api, topic)))
    {
        let opening = format!("{api:?} {topic} ").repeat(300);
        let with_tools = |prompt: &str| {
            let mut body = request_body(api, prompt, 5, false);
            if api == Api::Chat {
                body["tools"] =
                    json!([{"type": "function", "function": {"name": format!("f{topic}")}}]);
            }
            body
        };
        let (home, reason) = prefill_of(&cluster, api, &with_tools(&opening)).await;
        assert_eq!(reason, "new_prefix", "{api:?}");
        let before = cached_tokens(&cluster);
        let follow_up = with_tools(&(opening + &"and then ".repeat(50)));
        assert_eq!(
            prefill_of(&cluster, api, &follow_up).await,
            (home.clone(), "cached_prefix".into()),
            "{api:?}"
        );
        assert!(cached_tokens(&cluster) > before + 400, "{api:?}");
        homes.insert(home);
    }
    assert!(homes.len() > 3, "{homes:?}");
    assert_eq!(
        cluster
            .proxy
            .metric("pdproxy_placements_total role=decode reason=least_work")
            .await,
        40.0
    );
}

#[tokio::test]
async fn prefixes_are_kept_apart_by_model_salt_tools_and_system_text() {
    let cluster = routed(Mode::Write, &["--lora tuned"], &["--lora tuned"], "").await;
    let body = request_body(Api::Messages, &"the same words ".repeat(200), 5, false);
    prefill_of(&cluster, Api::Messages, &body).await;
    for (key, value, reason) in [
        ("model", json!("tuned"), "new_prefix"),
        ("cache_salt", json!("pepper"), "new_prefix"),
        ("system", json!("be brief"), "new_prefix"),
        ("tools", json!([{"name": "f"}]), "new_prefix"),
        ("temperature", json!(0.5), "cached_prefix"),
    ] {
        let mut other = body.clone();
        other[key] = value;
        assert_eq!(
            prefill_of(&cluster, Api::Messages, &other).await.1,
            reason,
            "{key}"
        );
    }
}

#[tokio::test]
async fn a_workers_prefixes_are_forgotten_when_it_restarts_or_is_flushed() {
    // The probes are told to miss the restart, so only the worker's counters can show it.
    let flags = "--load-check-interval-secs 0.05 --health-failure-threshold 1000";
    let mut cluster = routed(Mode::NixlPull, &[CACHE], &[""], flags).await;
    let body = request_body(Api::Completions, &"remember me ".repeat(200), 5, false);
    let reason = async |cluster: &Cluster| prefill_of(cluster, Api::Completions, &body).await.1;
    assert_eq!(
        [reason(&cluster).await, reason(&cluster).await],
        ["new_prefix", "cached_prefix"]
    );

    until_read_again(&cluster.prefill[0]).await;
    cluster.prefill[0].restart().unwrap();
    until_read_again(&cluster.prefill[0]).await;
    assert_eq!(
        [reason(&cluster).await, reason(&cluster).await],
        ["new_prefix", "cached_prefix"]
    );

    cluster.until_settled().await;
    assert_eq!(
        cluster
            .proxy
            .send("POST /flush_cache", &[], "")
            .await
            .status,
        200
    );
    assert_eq!(reason(&cluster).await, "new_prefix");

    cluster.until_settled().await;
    cluster.decode[0].fail_once(Fault::InternalError);
    let partly_flushed = cluster.proxy.send("POST /flush_cache", &[], "").await;
    assert!(partly_flushed.status >= 500);
    assert_eq!(reason(&cluster).await, "new_prefix");
}

#[tokio::test]
async fn a_worker_that_keeps_its_cache_fails_a_reset_and_keeps_its_prefixes() {
    let flags = "--health-failure-threshold 1000";
    let cluster = routed(Mode::NixlPull, &[CACHE], &[""], flags).await;
    let body = request_body(Api::Completions, &"remember me ".repeat(200), 5, false);
    prefill_of(&cluster, Api::Completions, &body).await;
    cluster.until_settled().await;

    // This request goes straight to prefill, and holds blocks there until it is dropped.
    let prefill = &cluster.prefill[0];
    prefill.fail_once(Fault::StallMidStream);
    let mut other = Client::connect(prefill.config.address()).await.unwrap();
    let stalled = request_body(Api::Completions, "a", 5, true).to_string();
    let json = [("content-type", "application/json")];
    let _stream = other.send(COMPLETIONS, &json, stalled).await.unwrap();
    until_blocks_held(prefill).await;

    let reset = cluster
        .proxy
        .send("POST /reset_prefix_cache", &[], "")
        .await;
    assert_eq!(
        (reset.status, reset.json().await),
        (200, json!({"success": false}))
    );
    let flush = cluster.proxy.send("POST /flush_cache", &[], "").await;
    assert!(flush.error(503).await.contains("kept its cache"));
    assert_eq!(
        prefill_of(&cluster, Api::Completions, &body).await.1,
        "cached_prefix"
    );
}

#[tokio::test]
async fn a_refused_prompt_pushes_no_prefix_out() {
    let cluster = routed(Mode::NixlPull, &[CACHE], &[""], "--max-tree-size 40000").await;
    let body = request_body(Api::Completions, &"remember me ".repeat(200), 5, false);
    prefill_of(&cluster, Api::Completions, &body).await;
    cluster.prefill[0].fail_once(Fault::BadRequest);
    let huge = request_body(Api::Completions, &"too long ".repeat(9000), 5, false);
    cluster
        .proxy
        .post("/v1/completions", &huge)
        .await
        .error(400)
        .await;
    assert_eq!(
        prefill_of(&cluster, Api::Completions, &body).await.1,
        "cached_prefix"
    );
}

/// Sends a prompt that prefill refuses, and waits until the proxy has finished with it.
async fn refuse(cluster: &Cluster, body: &Value) {
    cluster.prefill[0].fail_once(Fault::BadRequest);
    cluster
        .proxy
        .post("/v1/completions", body)
        .await
        .error(400)
        .await;
    cluster.until_settled().await;
}

#[tokio::test]
async fn a_refused_prompt_leaves_the_prefix_that_it_shares_cached() {
    let cluster = routed(Mode::NixlPull, &[CACHE], &[""], "--max-tree-size 40000").await;
    let with_system_text = |rest: &str| {
        request_body(
            Api::Completions,
            &("system text ".repeat(200) + rest),
            5,
            false,
        )
    };
    prefill_of(&cluster, Api::Completions, &with_system_text("first")).await;
    refuse(&cluster, &with_system_text(&"too long ".repeat(9000))).await;
    let (_, reason) = prefill_of(&cluster, Api::Completions, &with_system_text("second")).await;
    assert_eq!(reason, "cached_prefix");
}

#[tokio::test]
async fn a_refused_prompt_never_counts_as_cached() {
    let cluster = routed(Mode::NixlPull, &[CACHE], &[""], "").await;
    let [refused, other] = ["refused ", "another one "]
        .map(|words| request_body(Api::Completions, &words.repeat(500), 5, false));
    refuse(&cluster, &refused).await;
    // This moves the cache's clock past the time at which the refused prompt was recorded.
    prefill_of(&cluster, Api::Completions, &other).await;
    let (_, reason) = prefill_of(&cluster, Api::Completions, &refused).await;
    assert_eq!(reason, "new_prefix");
}
