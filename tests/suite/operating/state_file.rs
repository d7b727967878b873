//! `--state-file`: what a proxy that was killed still knows.

use std::{fs, path::Path};

use crate::{
    cluster::takeover,
    placement::groups::{V1, V2, count_on_v2},
    support::*,
};

const FAILED: &str = "pdproxy_state_file_failed";

/// As version 1 was first written.
const VERSION_1: &str = r#"{"version":1,"settings":[{"version":1798761600000000,"setting":{"group_weights":{"v1":95.0}}},
{"version":1798761600000001,"setting":{"group":{"worker":"127.0.0.1:1","name":"v1"}}},
{"version":1798761600000002,"setting":{"weight":{"worker":"127.0.0.1:1","weight":2.0}}},
{"version":1798761600000003,"setting":{"drain":{"worker":"127.0.0.1:1","until":"undrain","moves":true}}},
{"version":1798761600000004,"setting":{"nodes":{"worker":"127.0.0.1:1","nodes":["10.0.0.1:1","10.0.0.2"]}}},
{"version":1798761600000005,"setting":{"cache_epoch":{"worker":"127.0.0.1:1","epoch":7}}}],
"added":[{"role":"decode","url":"http://127.0.0.1:1","dp_size":1,"moriio":null,"bootstrap_port":null,"p2p_address":null}],
"removed":["127.0.0.1:2"],"drained":["127.0.0.1:3"],
"starts":[["decode 10.0.0.1:6301@0",{"start":{"at":1,"first_used":2,"port_reused_at":3},"prompt_tokens":4,"last_read":5,"was_refused":false}]],
"strict_models":[6]}"#;

fn flag(folder: &Path) -> String {
    format!("--state-file {}/state", folder.display())
}

async fn kill(proxy: &mut Proxy) {
    proxy.process.signal(Signal::KILL);
    proxy.process.exit().await;
}

async fn start_again(proxy: &mut Proxy, flags: &str) {
    *proxy = Proxy::spawn(binary(), proxy.ports, flags).started().await;
}

#[tokio::test]
async fn a_rolled_back_canary_and_every_kind_of_drain_outlast_a_takeover_and_a_crash() {
    let folder = tempfile::tempdir().unwrap();
    let flags = flag(folder.path());
    let mut cluster = cluster(Mode::Write, &[V1, V2], &[V1, V2, V1, V1, V1, V1], &flags).await;
    edit(
        &cluster.proxy,
        "PUT /groups",
        json!({"weights": {"/v2": 1}}),
    )
    .await;
    let new = takeover::successor(binary(), cluster.proxy.ports, &flags).await;
    std::mem::replace(&mut cluster.proxy, new)
        .process
        .exit()
        .await;

    for (sim, query) in
        cluster.decode[2..]
            .iter()
            .zip(["", "until=undrain", "until=restart", "until=restart"])
    {
        edit(
            &cluster.proxy,
            &format!("POST {}/drain?{query}", path_of(sim)),
            Value::Null,
        )
        .await;
    }
    edit(
        &cluster.proxy,
        "PUT /groups",
        json!({"weights": {"/v1": 1}}),
    )
    .await;
    kill(&mut cluster.proxy).await;
    cluster.decode[5].restart_at_new_port().unwrap();
    start_again(&mut cluster.proxy, &flags).await;

    let states = [
        "healthy", "healthy", "healthy", "healthy", "drained", "drained", "drained", "healthy",
    ];
    for (sim, state) in cluster.workers().zip(states) {
        until_state(&cluster.proxy, sim, state).await;
    }
    assert_eq!(
        (
            count_on_v2(&cluster, 20).await,
            leg_count(&cluster.decode[2..5])
        ),
        (0, 0)
    );
}

#[tokio::test]
async fn a_stale_pair_is_kept_apart_whether_its_worker_restarted_before_the_crash_or_during_it() {
    for is_before in [true, false] {
        let folder = tempfile::tempdir().unwrap();
        let mut cluster = pair(Mode::Write, &flag(folder.path())).await;
        let until_saved = async |member: &str| {
            let is_saved = || {
                fs::read_to_string(folder.path().join("state"))
                    .unwrap()
                    .matches(&format!("\"{member}\":1"))
                    .count()
            };
            eventually("the file has it", async || {
                is_saved() >= if member == "first_used" { 2 } else { 1 }
            })
            .await;
        };
        cluster.assert_serves(Api::Chat, true).await;
        until_saved("first_used").await;
        if is_before {
            cluster.decode[0].restart().unwrap();
            until_saved("port_reused_at").await;
        }
        kill(&mut cluster.proxy).await;
        if !is_before {
            cluster.decode[0].restart().unwrap();
        }
        start_again(&mut cluster.proxy, &flag(folder.path())).await;
        cluster.until_all_serve().await;
        assert!(
            cluster
                .complete(true)
                .await
                .error(503)
                .await
                .contains("handshake_port")
        );
    }
}

#[tokio::test]
async fn version_1_opens_whole_and_added_and_removed_workers_stay_so() {
    let (folder, named) = (
        tempfile::tempdir().unwrap(),
        "--vllm-pd-disaggregation --kv-connector nixl --decode 127.0.0.1:2 127.0.0.1:3",
    );
    let (path, flags) = (
        folder.path().join("state"),
        format!("{named} {}", flag(folder.path())),
    );
    fs::write(&path, format!("\u{feff}{VERSION_1}")).unwrap();
    let mut proxy = proxy(&flags).await;
    let listed = async |proxy: &Proxy| {
        json!(
            workers(proxy)
                .await
                .iter()
                .map(|one| [&one["url"], &one["state"], &one["weight"]])
                .collect::<Vec<_>>()
        )
    };
    assert_eq!(
        listed(&proxy).await,
        json!([
            ["http://127.0.0.1:1", "drained", 2.0],
            ["http://127.0.0.1:3", "drained", null]
        ])
    );
    let [written, original] = [&*fs::read_to_string(&path).unwrap(), VERSION_1]
        .map(|text| serde_json::from_str::<Value>(text).unwrap());
    assert_eq!(written, original);

    edit(&proxy, "DELETE /workers/127.0.0.1:1", Value::Null).await;
    edit(&proxy, "DELETE /workers/127.0.0.1:3", Value::Null).await;
    edit(
        &proxy,
        "POST /workers",
        json!({"url": "127.0.0.1:4", "worker_type": "decode", "weight": 5}),
    )
    .await;
    kill(&mut proxy).await;
    start_again(&mut proxy, &flags).await;
    assert_eq!(
        listed(&proxy).await,
        json!([["http://127.0.0.1:4", "starting", 5.0]])
    );
}

#[tokio::test]
async fn a_damaged_file_is_set_aside_and_none_of_it_is_used() {
    for (text, cause) in [
        (&VERSION_1[..VERSION_1.len() - 30], "EOF while parsing"),
        ("", "EOF while parsing"),
        (
            &VERSION_1.replace("\"weight\":2.0", "\"weight\":-2.0"),
            "a weight is",
        ),
        (
            &VERSION_1.replace("\"starts\"", "\"stars\""),
            "missing field",
        ),
        (
            &VERSION_1.replacen("\"version\":1", "\"version\":2", 1),
            "it has version 2",
        ),
    ] {
        let folder = tempfile::tempdir().unwrap();
        fs::write(folder.path().join("state"), text).unwrap();
        let proxy = proxy(&flag(folder.path())).await;
        proxy.process.logs(cause).await;
        assert_eq!(
            proxy.get("/groups").await.json().await,
            json!({"groups": []})
        );
        assert_eq!(proxy.metric(&format!("{FAILED} operation=read")).await, 1.0);
        let mut files = fs::read_dir(folder.path())
            .unwrap()
            .map(|entry| entry.unwrap().path());
        let aside = files.find(|path| path.to_str().unwrap().contains("state.unusable-"));
        assert_eq!(fs::read_to_string(aside.unwrap()).unwrap(), text);
    }
}

#[tokio::test]
async fn a_file_that_cannot_be_written_stops_a_start_and_fails_an_edit_but_no_request() {
    let root = tempfile::tempdir().unwrap();
    let folder = root.path().join("folder");
    let mut refused = Proxy::spawn(binary(), Ports::free(), &flag(&folder));
    assert!(
        !refused.process.exit().await.success()
            && refused.process.log().contains("cannot write beside")
    );

    fs::create_dir(&folder).unwrap();
    let cluster = cluster(Mode::Write, &[""], &["", ""], &flag(&folder)).await;
    fs::rename(&folder, root.path().join("gone")).unwrap();
    let reply = cluster
        .proxy
        .post(
            &format!("{}/drain", path_of(&cluster.decode[0])),
            &Value::Null,
        )
        .await;
    assert_eq!(
        (reply.status, reply.json().await["code"].take()),
        (503, json!("CHANGE_NOT_SAVED"))
    );
    cluster.assert_serves(Api::Chat, true).await;
    assert_eq!(cluster.proxy.metric(FAILED).await, 1.0);

    fs::create_dir(&folder).unwrap();
    cluster.proxy.until_metric(FAILED, 0.0).await;
    let saved: Value = serde_json::from_slice(&fs::read(folder.join("state")).unwrap()).unwrap();
    assert_eq!(
        saved["drained"],
        json!([cluster.decode[0].config.address()])
    );
}
