//! Moving a worker's streams to other workers.

use futures_util::future::join_all;

use crate::{
    cluster::takeover::successor,
    support::{api_server::render_chart, *},
    workers::drains::drain,
};

/// A stream takes 20 minutes on this worker, and no time on one without flags.
const SLOW: &str = "--step-ms 2000 --disable-log-stats";
const TOKENS: u64 = 600;

async fn open_streams(proxy: &Proxy, count: usize) -> Vec<(Reply, String)> {
    let open = async |index| {
        let body = request_body(Api::Chat, &format!("prompt {index}"), TOKENS, true);
        (
            proxy.post(Api::Chat.path(), &body).await,
            expected_text(Api::Chat, &body, TOKENS),
        )
    };
    join_all((0..count).map(&open)).await
}

async fn assert_whole(streams: Vec<(Reply, String)>) {
    for (reply, expected) in streams {
        let generated = reply.generated().await;
        assert_eq!(
            (generated.text, generated.ending),
            (expected, Ending::Finished)
        );
    }
}

#[tokio::test]
async fn a_drain_at_one_daemon_moves_the_streams_of_another() {
    let (prefill, decode) = Layout::new(Mode::NixlPull, &[""], &[SLOW, ""]).start(Ports::free());
    let workers = Layout(
        prefill
            .iter()
            .chain(&decode)
            .map(|sim| sim.config.clone())
            .collect(),
    );
    let peers = [free_ports(1), free_ports(1)].map(|port| format!("127.0.0.1:{port}"));
    let key = file_with("shared-key");
    let flags = |own| {
        format!(
            "{} --resume-streams --peer-address {own} --peer-key-file {} --peers {}",
            workers.flags(),
            key.path().display(),
            peers.join(" ")
        )
    };
    let (a, b) = (
        proxy(&flags(&peers[0])).await,
        proxy(&flags(&peers[1])).await,
    );
    for daemon in [&a, &b] {
        daemon.until_metric("pdproxy_worker_healthy", 3.0).await;
        daemon.until_metric("pdproxy_peers_connected", 1.0).await;
    }
    let fast = path_of(&decode[1]);
    edit(&b, &format!("POST {fast}/drain"), Value::Null).await;
    let streams = open_streams(&b, 8).await;
    edit(&b, &format!("POST {fast}/undrain"), Value::Null).await;

    let mut hook = drain(&a, &decode[0], "--move --wait");
    assert_whole(streams).await;
    assert!(hook.exit().await.success(), "{}", hook.log());
    assert_eq!(decode[0].observed().running.get(), 0);
    assert_eq!(b.metric("pdproxy_stream_moves_total result=ok").await, 8.0);
    assert_eq!(b.metric("pdproxy_worker_failures_total").await, 0.0);
}

#[tokio::test]
async fn a_stream_that_has_nowhere_to_go_stays_and_is_whole() {
    let cluster = cluster(Mode::Write, &[""], &["--step-ms 5"], "--resume-streams").await;
    let streams = open_streams(&cluster.proxy, 2).await;
    let line = format!("POST {}/drain?move=true", path_of(&cluster.decode[0]));
    assert_eq!(
        edit(&cluster.proxy, &line, Value::Null).await["resumes_streams"],
        true
    );
    assert_whole(streams).await;
    assert!(
        cluster
            .proxy
            .metric("pdproxy_stream_moves_total result=no_answer")
            .await
            >= 2.0
    );
    cluster.until_settled().await;
}

#[tokio::test]
async fn a_move_that_cannot_work_says_so() {
    let cluster = pair(Mode::Read, "").await;
    let line = format!("POST {}/drain?move=yes", path_of(&cluster.decode[0]));
    let refusal = cluster.proxy.send(&line, &[], "").await;
    assert_eq!(refusal.status, 400);
    assert!(refusal.text().await.contains("move must be true or false"));
    let mut hook = drain(&cluster.proxy, &cluster.decode[0], "--move");
    assert!(hook.exit().await.success());
    assert!(
        hook.log().contains("without --resume-streams"),
        "{}",
        hook.log()
    );
}

#[tokio::test]
async fn the_example_workers_hook_returns_once_their_streams_have_moved() {
    if !has_programs(&["helm", "curl"]) {
        return;
    }
    let cluster = cluster(
        Mode::Write,
        &[""],
        &[SLOW, ""],
        "--resume-streams --admin-api-key made-by-the-chart",
    )
    .await;
    let (proxy, fast) = (&cluster.proxy, path_of(&cluster.decode[1]));
    let as_admin = async |action| {
        let (line, key) = (
            format!("POST {fast}/{action}"),
            [("x-api-key", "made-by-the-chart")],
        );
        assert_eq!(proxy.send(&line, &key, "").await.status, 200);
    };
    as_admin("drain").await;
    let streams = open_streams(proxy, 2).await;
    as_admin("undrain").await;

    let port = proxy.ports.clients.port();
    let settings = format!("--set exampleWorkers.enabled=true,ports.clients={port}");
    let chart = render_chart(&settings).await;
    let (_, hook) = chart.rsplit_once("- |\n").unwrap();
    let (hook, _) = hook.split_once("      ports:").unwrap();
    let worker = cluster.decode[0].config.address();
    let mut bash = command("bash");
    bash.env("HOST_IP", worker.ip().to_string())
        .env("ADMIN_KEY", "made-by-the-chart");
    let hook = hook.replace(":8200/", &format!(":{}/", worker.port()));
    run(bash, &hook).await;
    assert_eq!(entry_of(proxy, &cluster.decode[0]).await["may_stop"], true);
    assert_whole(streams).await;
}

#[tokio::test]
async fn a_thousand_streams_of_a_dead_worker_all_wait_their_turn_to_be_resumed() {
    let mut cluster = cluster(
        Mode::NixlPull,
        &[""],
        &["--step-ms 600000 --blocks 100000", ""],
        "--resume-streams --shards 1 --stream-idle-timeout-secs 600",
    )
    .await;
    drain_by_api(&cluster.proxy, &cluster.decode[1]).await;
    let body = request_body(Api::Completions, "hello", 3, true);
    let streams =
        join_all((0..1000).map(|_| cluster.proxy.post(Api::Completions.path(), &body))).await;
    undrain(&cluster.proxy, &cluster.decode[1]).await;
    cluster.decode[0].kill();
    let expected = expected_text(Api::Completions, &body, 3);
    assert_whole(
        streams
            .into_iter()
            .map(|reply| (reply, expected.clone()))
            .collect(),
    )
    .await;
}

#[tokio::test]
async fn a_replaced_process_moves_its_streams_to_a_worker_that_only_a_later_one_has_met() {
    let mut cluster = cluster(Mode::Read, &[""], &[SLOW], "--resume-streams").await;
    let (streams, ports) = (open_streams(&cluster.proxy, 3).await, cluster.proxy.ports);
    let mut replaced = Vec::new();
    for _ in 0..2 {
        let new = successor(binary(), ports, "--resume-streams").await;
        let old = std::mem::replace(&mut cluster.proxy, new);
        old.process.logs("another process has the ports").await;
        replaced.push(old);
    }
    cluster
        .decode
        .extend(Layout::new(Mode::Read, &[], &[""]).start(ports).1);
    eventually("the successor has the worker", async || {
        cluster.proxy.get(&path_of(&cluster.decode[1])).await.status == 200
    })
    .await;
    cluster.until_all_serve().await;
    // A process that was replaced listens for a moment longer, and refuses edits.
    let drain = format!("POST {}/drain?move=true", path_of(&cluster.decode[0]));
    eventually("the drain is taken", async || {
        cluster.proxy.send(&drain, &[], "").await.status == 200
    })
    .await;
    assert_whole(streams).await;
}

#[tokio::test]
async fn no_stream_is_moved_after_an_undrain() {
    let cluster = cluster(
        Mode::NixlPull,
        &[""],
        &["--step-ms 5"; 2],
        "--resume-streams",
    )
    .await;
    let (proxy, path) = (&cluster.proxy, path_of(&cluster.decode[0]));
    let drain = async || edit(proxy, &format!("POST {path}/drain?move=true"), Value::Null).await;
    eventually("the drain has taken hold", async || {
        drain().await["may_stop"] == true
    })
    .await;
    undrain(proxy, &cluster.decode[0]).await;
    let body = request_body(Api::Chat, "hello", 20, true);
    join_all((0..4).map(|_| right_answer(proxy, Api::Chat, &body, 20))).await;
    assert_eq!(leg_count(&cluster.decode), 4);
}

#[tokio::test]
async fn a_stream_moves_with_its_kv_and_is_computed_again_only_if_that_fails() {
    let (slow, prompt) = (format!("{CACHE} --step-ms 2000"), "word ".repeat(4000));
    let cases = [
        ("", None),
        ("", Some(Fault::InternalError)),
        ("--no-prefix-fetch", None),
    ];
    for (flags, fault) in cases {
        let cluster = cluster(
            Mode::NixlPull,
            &[""],
            &[&slow, CACHE],
            &format!("--resume-streams {flags}"),
        )
        .await;
        let (proxy, [old, new]) = (&cluster.proxy, [0, 1].map(|index| &cluster.decode[index]));
        // A worker's first transfer ends its trial.
        drain_by_api(proxy, old).await;
        cluster.assert_serves(Api::Chat, true).await;
        undrain(proxy, old).await;
        drain_by_api(proxy, new).await;
        let body = request_body(Api::Chat, &prompt, TOKENS, true);
        let stream = (
            proxy.post(Api::Chat.path(), &body).await,
            expected_text(Api::Chat, &body, TOKENS),
        );
        undrain(proxy, new).await;

        fault.into_iter().for_each(|fault| old.fail_once(fault));
        edit(
            proxy,
            &format!("POST {}/drain?move=true", path_of(old)),
            Value::Null,
        )
        .await;
        assert_whole(vec![stream]).await;
        let has_fetched = flags.is_empty() && fault.is_none();
        assert_eq!(leg_count(&cluster.prefill), if has_fetched { 2 } else { 3 });
        assert!(
            cluster
                .decode
                .iter()
                .all(|sim| sim.observed().tokens_computed.get() < 100)
        );
        assert_eq!(
            proxy.metric("pdproxy_stream_moves_total result=ok").await,
            1.0
        );
        cluster.until_settled().await;
    }
}
