//! Versions of one model's weights in one fleet. A transfer between two of them is a violation.

use crate::{
    cluster::{peers, takeover},
    support::{api_server::ApiServer, *},
    workers::pods,
};

pub const V1: &str = "--root /v1 --weights 1";
pub const V2: &str = "--root /v2 --weights 2";

/// The first prefill and the first decode worker have version 1, and the others version 2.
async fn two_versions(mode: Mode, flags: &str) -> Cluster {
    cluster(mode, &[V1, V2], &[V1, V2, V2], flags).await
}

async fn weigh(proxy: &Proxy, weights: Value) -> Value {
    edit(proxy, "PUT /groups", json!({"weights": weights})).await
}

/// For each session, whether version 2 served it. An empty name is no session.
async fn served_by_v2(cluster: &Cluster, sessions: impl IntoIterator<Item = String>) -> Vec<bool> {
    let mut versions = Vec::new();
    for session in sessions {
        let before = legs(&cluster.prefill[1]).len();
        let body = request_body(Api::Completions, &fastrand::u64(..).to_string(), 2, true);
        let reply = cluster
            .proxy
            .send(COMPLETIONS, &[("x-session-id", &session)], body.to_string())
            .await;
        assert_eq!(
            reply.generated().await.text,
            expected_text(Api::Completions, &body, 2)
        );
        versions.push(legs(&cluster.prefill[1]).len() > before);
    }
    versions
}

pub async fn count_on_v2(cluster: &Cluster, requests: usize) -> usize {
    let versions = served_by_v2(cluster, vec![String::new(); requests]).await;
    versions.into_iter().filter(|&is_v2| is_v2).count()
}

#[tokio::test]
async fn workers_pair_only_with_the_same_root() {
    for mode in [Mode::Read, Mode::Write, Mode::NixlPull, Mode::Mooncake] {
        let cluster = two_versions(mode, "").await;
        assert_eq!(count_on_v2(&cluster, 20).await, 10);
        for (series, sum) in [
            ("pdproxy_group_requests_total group=/v2 outcome=ok", 10.0),
            (
                "pdproxy_group_time_to_first_token_seconds_count group=/v1",
                10.0,
            ),
            ("pdproxy_worker_group group=/v2", 3.0),
            ("pdproxy_worker_warnings", 0.0),
        ] {
            cluster.proxy.until_metric(series, sum).await;
        }
    }
}

#[tokio::test]
async fn two_paths_pair_if_fingerprints_agree_or_else_once_one_group_is_named() {
    let (prefill, decode) = (["--root /a"], ["--root /b"]);
    let agreeing = cluster(Mode::Write, &prefill, &decode, "").await;
    agreeing.assert_serves(Api::Chat, true).await;
    assert_eq!(agreeing.proxy.metric("pdproxy_worker_warnings").await, 0.0);

    let cluster = cluster(Mode::Write, &prefill, &decode, "--no-weights-probe").await;
    let refusal = cluster.complete(true).await.error(503).await;
    assert!(refusal.contains("name one group for both"), "{refusal}");
    for sim in cluster.workers() {
        let line = format!("PATCH {}", path_of(sim));
        edit(&cluster.proxy, &line, json!({"group": "one"})).await;
        assert_eq!(sim.observed().probes.get(), 0);
    }
    cluster.assert_serves(Api::Chat, true).await;
}

#[tokio::test]
async fn a_roll_out_that_loses_its_last_old_prefill_refuses_rather_than_mix_versions() {
    let mut cluster = cluster(Mode::Write, &[V1], &[V1], "").await;
    (
        cluster.prefill[0].config.root,
        cluster.prefill[0].config.weights,
    ) = ("/v2".into(), 2);
    cluster.prefill[0].restart_at_new_port().unwrap();
    until_entry(&cluster.proxy, &cluster.prefill[0], "group", "/v2").await;
    cluster.until_all_serve().await;
    for _ in 0..2 {
        assert!(
            cluster
                .complete(true)
                .await
                .error(503)
                .await
                .contains("in different groups")
        );
        let new = takeover::successor(binary(), cluster.proxy.ports, "").await;
        std::mem::replace(&mut cluster.proxy, new)
            .process
            .exit()
            .await;
    }
}

#[tokio::test]
async fn a_canary_takes_its_share_and_then_all_and_can_be_rolled_back() {
    let mut cluster = two_versions(Mode::NixlPull, "--policy cache_aware").await;
    weigh(&cluster.proxy, json!({"/v1": 95, "/v2": 5})).await;
    let canary = count_on_v2(&cluster, 600).await;
    assert!((6..=65).contains(&canary), "{canary}");
    weigh(&cluster.proxy, json!({"/v2": 0.1})).await;
    assert_eq!(count_on_v2(&cluster, 20).await, 20);
    assert_eq!(
        cluster.proxy.get("/groups").await.json().await["groups"],
        json!([
            {"name": "/v1", "weight": null, "prefill": 1, "decode": 1, "regular": 0},
            {"name": "/v2", "weight": 0.1, "prefill": 1, "decode": 2, "regular": 0},
        ])
    );
    let weights = json!({"weights": {"/v1": 1, "/v2": 0, "v3": 1}});
    let answer = edit(&cluster.proxy, "PUT /groups?force=true", weights).await;
    assert_eq!(
        answer["message"],
        "The weights are set, but no worker is in v3 yet"
    );
    assert_eq!(count_on_v2(&cluster, 20).await, 0);
    assert_eq!(cluster.proxy.metric("pdproxy_group_weight").await, 2.0);

    // A group without weight is better than no answer.
    cluster.decode[0].kill();
    for _ in 0..5 {
        cluster.assert_serves(Api::Completions, true).await;
    }
}

#[tokio::test]
async fn a_session_stays_in_its_group_while_that_has_any_weight() {
    let sessions = || (0..40).map(|number| format!("session-{number}"));
    let mut cluster = two_versions(Mode::Write, "--policy random").await;
    let first = served_by_v2(&cluster, sessions()).await;
    assert!(first.contains(&true) && first.contains(&false));
    assert_eq!(served_by_v2(&cluster, sessions()).await, first);
    weigh(&cluster.proxy, json!({"/v1": 1, "/v2": 1000})).await;
    assert_eq!(served_by_v2(&cluster, sessions()).await, first);

    let new = takeover::successor(binary(), cluster.proxy.ports, "").await;
    std::mem::replace(&mut cluster.proxy, new)
        .process
        .exit()
        .await;
    assert_eq!(cluster.proxy.metric("pdproxy_group_weight").await, 1001.0);
    assert_eq!(served_by_v2(&cluster, sessions()).await, first);
    weigh(&cluster.proxy, json!({"/v2": 1})).await;
    assert_eq!(served_by_v2(&cluster, sessions()).await, [true; 40]);
}

#[tokio::test]
async fn the_worker_api_names_groups_and_refuses_what_is_no_group_or_weight() {
    let proxy = proxy("--vllm-pd-disaggregation --kv-connector nixl").await;
    let layout = Layout::new(
        Mode::NixlPull,
        &["--weights 1", "--weights 2"],
        &["--weights 1", "--weights 2"],
    );
    let (prefill, decode) = layout.start(proxy.ports);
    let cluster = Cluster {
        proxy,
        prefill,
        decode,
    };
    for sim in cluster.workers() {
        let (role, group) = (
            format!("{:?}", sim.config.role).to_lowercase(),
            format!("v{}", sim.config.weights),
        );
        edit(
            &cluster.proxy,
            "POST /workers",
            json!({"url": sim.config.address(), "worker_type": role, "group": group}),
        )
        .await;
    }
    assert_eq!(count_on_v2(&cluster, 20).await, 10);

    let patch = format!("PATCH {}", path_of(&cluster.decode[0]));
    for (line, body, cause) in [
        (&*patch, json!({"group": "a\nb"}), "printable text"),
        (&patch, json!({"group": "v2", "weight": -1}), "from 0 to"),
        (&patch, json!({"grup": "v2"}), "unknown field `grup`"),
        ("PUT /groups", json!({"v1": 5}), "expected `weights`"),
        (
            "PUT /groups",
            json!({"weights": {"v1": "5%"}}),
            "invalid type",
        ),
        ("PUT /groups", json!({"weights": {"v1": 1e30}}), "from 0 to"),
    ] {
        let reply = cluster.proxy.send(line, &[], body.to_string()).await;
        assert_eq!(reply.status, 400);
        assert!(reply.text().await.contains(cause), "{body}");
    }
    assert_eq!(
        entry_of(&cluster.proxy, &cluster.decode[0]).await["group"],
        "v1"
    );
    edit(&cluster.proxy, &patch, json!({"group": null})).await;
    assert_eq!(
        entry_of(&cluster.proxy, &cluster.decode[0]).await["group"],
        "/mnt/models"
    );
}

#[tokio::test]
async fn peers_share_settings_and_one_that_starts_later_learns_them() {
    let fleet = peers::Fleet::new("");
    let (a, b) = fleet.two_daemons().await;
    edit(
        &a,
        "PUT /groups?force=true",
        json!({"weights": {"blue": 7}}),
    )
    .await;
    edit(
        &b,
        &format!("PATCH {}", path_of(&fleet.prefill[0])),
        json!({"group": "blue", "weight": 2}),
    )
    .await;
    let c = fleet.daemon(2).await;
    for daemon in [&a, &b, &c] {
        daemon
            .until_metric("pdproxy_group_weight group=blue", 7.0)
            .await;
        until_entry(daemon, &fleet.prefill[0], "group", "blue").await;
        until_entry(daemon, &fleet.prefill[0], "weight", 2.0).await;
    }
}

#[tokio::test]
async fn a_pods_label_names_its_group_and_the_leases_carry_the_weights() {
    let port = free_ports(1);
    let Some(api) = ApiServer::with_chart(&format!(
        "--set connector=nixl,pods.port={port},hints=false"
    ))
    .await
    else {
        return;
    };
    let mut sims = Vec::new();
    for (host, role, group) in [
        (2, "prefill", "old"),
        (3, "decode", "old"),
        (4, "prefill", "new"),
        (5, "decode", "new"),
    ] {
        let sim = pods::start(
            if role == "prefill" {
                Role::Prefill
            } else {
                Role::Decode
            },
            Mode::NixlPull,
            host,
            port,
        );
        let labels = json!({"pdproxy/role": role, "pdproxy/group": group});
        pods::create_pod(&api, &format!("{role}-{group}"), "a", labels, &sim).await;
        sims.push(sim);
    }
    let (a, b) = tokio::join!(
        api.daemon("a", Ports::free()),
        api.daemon("b", Ports::free())
    );
    b.until_metric("pdproxy_worker_healthy", 4.0).await;
    weigh(&a, json!({"new": 1})).await;
    b.until_metric("pdproxy_group_weight", 1.0).await;
    for number in 0..8 {
        b.post(
            "/v1/completions",
            &request_body(Api::Completions, &number.to_string(), 1, true),
        )
        .await
        .generated()
        .await;
    }
    assert_eq!([leg_count(&sims[..2]), leg_count(&sims[2..])], [0, 16]);
    let refused = b
        .send(
            &format!("PATCH {}", path_of(&sims[0])),
            &[],
            r#"{"group": "new"}"#,
        )
        .await;
    assert!(
        refused
            .text()
            .await
            .contains("its pod's label names its group")
    );

    // With every daemon gone, the Leases still have the weights.
    drop((a, b));
    api.daemon("a", Ports::free())
        .await
        .until_metric("pdproxy_group_weight", 1.0)
        .await;
}
