//! Changes to `--config` while the proxy runs, and the commands that change groups and drains.

use super::ConfigFile;
use crate::{
    placement::groups::{V1, V2, count_on_v2},
    support::*,
};

const FAILED: &str = "pdproxy_reload_failed files=config";
const NEEDS_TAKEOVER: &str = "pdproxy_takeover_needed";

/// Returns once the proxy has taken the file.
async fn apply(proxy: &Proxy, file: &ConfigFile, text: &str) {
    let reloads = || {
        proxy
            .process
            .log()
            .matches("--config were read again")
            .count()
    };
    let before = reloads();
    file.write(text);
    eventually("the file is taken", async || reloads() > before).await;
}

async fn until_completion_gets(cluster: &Cluster, status: u16) -> Reply {
    let mut last = None;
    eventually(&format!("a completion gets {status}"), async || {
        last.insert(cluster.complete(true).await).status == status
    })
    .await;
    last.unwrap()
}

fn subcommand(proxy: &Proxy, words: &str) -> (bool, String) {
    let output = command(&format!("{BINARY} {words} --proxy {}", proxy.ports.clients))
        .output()
        .unwrap();
    (
        output.status.success(),
        String::from_utf8([output.stdout, output.stderr].concat()).unwrap(),
    )
}

#[tokio::test]
async fn limits_deadlines_keys_and_features_change_under_an_open_stream() {
    let file = ConfigFile::new("# Nothing yet");
    let cluster = cluster(Mode::NixlPull, &[""], &["--step-ms 5"], &file.flag()).await;
    let (proxy, mut open) = (&cluster.proxy, endless_stream(&cluster.proxy).await);
    for (text, status, cause) in [
        (
            "max-concurrent-requests = 1\nqueue-size = 0",
            429,
            "--max-concurrent-requests",
        ),
        (
            "max-concurrent-requests = 1\nqueue-timeout-secs = 0",
            429,
            "--queue-timeout-secs",
        ),
        ("max-payload-size = 10", 413, "10"),
        ("rate-limit-tokens-per-second = 1", 429, "--rate-limit"),
        ("client-api-key = 'a'", 401, "key"),
        ("health-check-endpoint = '/missing'", 503, "no healthy"),
    ] {
        apply(proxy, &file, text).await;
        let message = until_completion_gets(&cluster, status)
            .await
            .error(status)
            .await;
        assert!(message.contains(cause), "{text}: {message}");
        if status != 503 {
            assert!(open.chunk().await.unwrap().is_some());
        }
    }
    apply(
        proxy,
        &file,
        "routing-headers = true\naccess-log = true\nearly-first-token = true",
    )
    .await;
    assert!(
        until_completion_gets(&cluster, 200)
            .await
            .header("x-pdproxy-decode")
            .is_some()
    );
    proxy.process.logs("early_token_ms").await;
    proxy
        .process
        .logs("have changed: access-log, early-first-token, health-check-endpoint, routing-headers")
        .await;

    apply(proxy, &file, "first-token-timeout-secs = 0.2").await;
    cluster.prefill[0].fail(Fault::Stalled).await;
    until_completion_gets(&cluster, 504).await;
    cluster.prefill[0].heal();
    assert_eq!(proxy.metric(NEEDS_TAKEOVER).await, 0.0);
}

#[tokio::test]
async fn a_lowered_limit_takes_effect_as_requests_end_and_the_log_level_at_once() {
    let file = ConfigFile::new("max-concurrent-requests = 3\nqueue-size = 0");
    let cluster = cluster(Mode::Write, &[""], &["--step-ms 5"], &file.flag()).await;
    let proxy = &cluster.proxy;
    let mut open = vec![
        endless_stream(proxy).await,
        endless_stream(proxy).await,
        endless_stream(proxy).await,
    ];
    apply(proxy, &file, "max-concurrent-requests = 1\nqueue-size = 0").await;
    open.truncate(1);
    proxy.until_metric("pdproxy_inflight_requests", 1.0).await;
    assert_eq!(cluster.complete(true).await.status, 429);

    file.write("max-concurrent-requests = 2\nqueue-size = 0\nlog-level = 'error'");
    until_completion_gets(&cluster, 200).await;
    drain_by_api(proxy, &cluster.prefill[0]).await;
    apply(proxy, &file, "log-level = 'info'").await;
    assert!(!proxy.process.log().contains("was drained"));
}

#[tokio::test]
async fn a_key_that_needs_a_takeover_is_named_and_a_mistake_changes_nothing() {
    let file = ConfigFile::new("routing-headers = true");
    let cluster = pair(Mode::Write, &file.flag()).await;
    let proxy = &cluster.proxy;
    let has_headers = async || {
        cluster
            .complete(true)
            .await
            .header("x-pdproxy-decode")
            .is_some()
    };
    for (text, cause) in [
        ("queue-sise = 1", "line 1: there is no key"),
        ("", "is empty"),
        ("api-key-file = 'late'", "cannot read"),
    ] {
        file.write(text);
        proxy.process.logs(cause).await;
        assert!(has_headers().await && proxy.metric(FAILED).await == 1.0);
    }
    std::fs::write(file.beside("late"), "key").unwrap();
    proxy.until_metric(FAILED, 0.0).await;

    // Stating a default is no change.
    apply(
        proxy,
        &file,
        "routing-headers = true\nprefix-index-bytes = '1Mi'\nmax-workers = 4096",
    )
    .await;
    proxy
        .process
        .logs("keep their old values until a takeover: prefix-index-bytes")
        .await;
    assert_eq!(proxy.metric(NEEDS_TAKEOVER).await, 1.0);
    eventually("the other keys apply", has_headers).await;
    apply(proxy, &file, "max-workers = 4096").await;
    assert_eq!(proxy.metric(NEEDS_TAKEOVER).await, 0.0);
}

#[tokio::test]
async fn workers_come_and_go_with_the_file_unless_their_connector_changes_too() {
    let (prefill, decode) =
        Layout::new(Mode::NixlPull, &[""], &["--step-ms 5"; 2]).start(Ports::free());
    let text = |index: usize| {
        format!(
            "prefill = '{}'\ndecode = ['{}']\n",
            prefill[0].config.address(),
            decode[index].config.address()
        )
    };
    let (first, second) = (text(0), text(1));
    let file = ConfigFile::new(&first);
    let proxy = proxy(&format!(
        "--vllm-pd-disaggregation --kv-connector nixl {}",
        file.flag()
    ))
    .await;
    let cluster = Cluster {
        proxy,
        prefill,
        decode,
    };
    let proxy = &cluster.proxy;
    proxy.until_status("/readiness", 200).await;
    let mut open = endless_stream(proxy).await;

    apply(proxy, &file, &format!("{second}decode-dp-size = 2")).await;
    proxy
        .process
        .logs("until a takeover: decode, decode-dp-size")
        .await;
    assert_eq!(proxy.get(&path_of(&cluster.decode[1])).await.status, 404);

    apply(proxy, &file, &second).await;
    until_state(proxy, &cluster.decode[0], "leaving").await;
    until_state(proxy, &cluster.decode[1], "healthy").await;
    cluster.assert_serves(Api::Chat, true).await;
    assert!(open.chunk().await.unwrap().is_some() && legs(&cluster.decode[1]).len() == 1);
    drop(open);
    proxy.until_status(&path_of(&cluster.decode[0]), 404).await;

    // A worker from the API is not interrupted when the file comes to name it, and leaves with that name.
    let entry = json!({"url": cluster.decode[0].config.address(), "worker_type": "decode"});
    edit(proxy, "POST /workers", entry).await;
    apply(proxy, &file, &first).await;
    proxy.until_status(&path_of(&cluster.decode[1]), 404).await;
    let added = format!("{} was added", cluster.decode[0].config.address());
    assert_eq!(proxy.process.log().matches(&added).count(), 1);
    apply(proxy, &file, &second).await;
    proxy.until_status(&path_of(&cluster.decode[0]), 404).await;
}

#[tokio::test]
async fn what_the_file_states_stands_above_the_api_and_a_misspelt_group_is_refused() {
    let file = ConfigFile::new("[groups.'/v1']\nweight = 1");
    let cluster = cluster(Mode::Write, &[V1, V2], &[V1, V2, V2], &file.flag()).await;
    let (proxy, worker) = (&cluster.proxy, &cluster.decode[1]);
    assert_eq!(count_on_v2(&cluster, 10).await, 0);

    let typo = "[groups.'/v2']\nweight = 5\n[groups.'/v11']\nweight = 95";
    file.write(typo);
    proxy
        .process
        .logs("line 3: no worker is in the group /v11")
        .await;
    assert_eq!(count_on_v2(&cluster, 10).await, 0);
    let mut refused = Proxy::spawn(
        binary(),
        proxy.ports,
        &format!("--takeover {}", file.flag()),
    );
    assert!(
        !refused.process.exit().await.success() && refused.process.log().contains("the group /v11")
    );

    let address = worker.config.address();
    apply(
        proxy,
        &file,
        &format!("{typo}\nforce = true\n[workers.'{address}']\ndrain = true\nweight = 3"),
    )
    .await;
    until_state(proxy, worker, "drained").await;
    assert_eq!(
        (count_on_v2(&cluster, 10).await, legs(worker).len()),
        (10, 0)
    );
    for words in [format!("undrain {address}"), "groups /v1=1".to_owned()] {
        assert!(
            matches!(subcommand(proxy, &words), (false, text) if text.contains("--config states that"))
        );
    }
    let patch = format!("PATCH {}", path_of(worker));
    assert_eq!(
        proxy
            .send(&patch, &[], r#"{"group": "a", "weight": 1}"#)
            .await
            .status,
        400
    );
    let entry = entry_of(proxy, worker).await;
    assert_eq!(
        [&entry["weight"], &entry["group"]],
        [&json!(3.0), &json!("/v2")]
    );

    apply(proxy, &file, "# Nothing").await;
    until_state(proxy, worker, "healthy").await;
    assert_eq!(count_on_v2(&cluster, 10).await, 5);
}

#[tokio::test]
async fn the_commands_set_weights_and_end_a_drain() {
    let cluster = cluster(Mode::Write, &[V1, V2], &[V1, V2], "").await;
    let (proxy, worker) = (&cluster.proxy, &cluster.decode[1]);
    let table = "WEIGHT   PREFILL  DECODE   REGULAR  GROUP\n0.1      1        1        0        /v1\n-        1        1        0        /v2\n";
    assert_eq!(
        subcommand(proxy, "groups /v1=0.1"),
        (true, table.to_owned())
    );
    for words in ["groups /v11=95 /v2=5", "groups v2=0"] {
        assert!(
            matches!(subcommand(proxy, words), (false, text) if text.contains("no worker is in"))
        );
    }
    assert_eq!(
        (
            subcommand(proxy, "groups").1,
            count_on_v2(&cluster, 10).await
        ),
        (table.to_owned(), 0)
    );
    // A name that is there already, or that gets nothing, needs no force.
    for words in [
        "groups /v1=1 /v3=0",
        "groups /v1=1 /v3=1 --force",
        "groups /v1=1 /v3=2",
        "groups --clear",
    ] {
        assert!(subcommand(proxy, words).0, "{words}");
    }
    assert_eq!(count_on_v2(&cluster, 10).await, 5);

    for (verb, state) in [("drain", "drained"), ("undrain", "healthy")] {
        assert!(subcommand(proxy, &format!("{verb} {}", worker.config.address())).0);
        assert_eq!(entry_of(proxy, worker).await["state"], state);
    }
    assert!(
        matches!(subcommand(proxy, "undrain 127.0.0.1:1"), (false, text) if text.contains("not found"))
    );
}

#[tokio::test]
async fn only_an_administrator_sends_a_request_to_a_chosen_group_and_its_session_stays() {
    let file = ConfigFile::new(
        "admin-api-key = 'admin'\n[groups.'/v1']\nweight = 1\n[groups.'/v2']\nweight = 1e-9",
    );
    let mut cluster = cluster(Mode::NixlPull, &[V1, V2], &[V1, V2], &file.flag()).await;
    let ask = async |cluster: &Cluster, key, group: Option<&str>| {
        let mut headers = vec![("x-api-key", key), ("x-session-id", "one")];
        headers.extend(group.map(|group| ("x-pdproxy-group", group)));
        let body = request_body(Api::Chat, "a", 1, false).to_string();
        let reply = cluster
            .proxy
            .send("POST /v1/chat/completions", &headers, body)
            .await;
        (reply.status, legs(&cluster.decode[1]).len())
    };
    for (key, group, outcome) in [
        ("admin", Some("/v2"), (200, 1)),
        ("client", None, (200, 1)),
        ("client", Some("/v2"), (403, 1)),
        ("admin", Some("/v3"), (503, 1)),
    ] {
        assert_eq!(ask(&cluster, key, group).await, outcome, "{key} {group:?}");
    }
    cluster.decode[1].kill();
    cluster.prefill[1].kill();
    cluster
        .proxy
        .until_metric("pdproxy_worker_healthy", 2.0)
        .await;
    assert_eq!(
        (
            ask(&cluster, "admin", Some("/v2")).await.0,
            legs(&cluster.decode[0]).len()
        ),
        (503, 1)
    );
    assert_eq!(ask(&cluster, "admin", Some("/v1")).await.0, 200);

    // Loopback is now an administrator, but the header is no key.
    apply(&cluster.proxy, &file, "client-api-key = 'client'").await;
    for (key, status) in [("client", 200), ("stranger", 401)] {
        eventually("the keys apply", async || {
            ask(&cluster, key, Some("/v1")).await.0 == status
        })
        .await;
    }
}
