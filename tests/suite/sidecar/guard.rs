//! Which hosts the header may name, and how many.

use super::pod::*;
use crate::{
    support::{api_server::ApiServer, netns::Netns, *},
    workers::pods::create_pod,
};

async fn status_for(pod: &Pod, named: &str) -> u16 {
    let reply = pod.ask_with(named, Api::Completions, &hello(false)).await;
    let is_plain = reply
        .header("content-type")
        .is_some_and(|kind| kind.starts_with("text/plain"));
    assert_eq!(is_plain, reply.status == 403);
    reply.status
}

/// In a namespace with nothing but loopback, a faulty guard still reaches nobody.
#[tokio::test]
async fn kernel_addresses_that_no_worker_may_have_are_refused_without_a_pool() {
    let Some(_cgroup) = privileged() else { return };
    let host = Netns::create();
    let _inside = host.enter();
    let pod = Pod::new(Mode::NixlPull, "", "", "").await;
    for named in [
        "169.254.1.1:80",
        "http://[fe80::1]:80",
        "[::ffff:169.254.1.1]:80",
        "0.0.0.0:80",
        "224.0.0.1:80",
    ] {
        assert_eq!(status_for(&pod, named).await, 403, "{named}");
    }
    assert_eq!(status_for(&pod, "0xa9fe0101:80").await, 502);
    assert_eq!(
        pod.proxy
            .metrics()
            .await
            .values("pdproxy_worker_healthy")
            .len(),
        1
    );
}

#[tokio::test]
async fn the_table_of_prefill_workers_is_bounded_and_keeps_those_at_work() {
    let prefill = ["--prefill-ms 600000", "", "", "", "", ""];
    let pod = Pod::launch(
        sidecar(),
        Layout::new(Mode::NixlPull, &prefill, &[""]),
        "--max-workers=4",
    )
    .await;
    let flood = async {
        until_legs(&pod.prefill[0], 1).await;
        for sim in &pod.prefill[1..] {
            assert_eq!(
                status_for(&pod, &sim.config.address().to_string()).await,
                200
            );
        }
        assert_eq!(
            pod.proxy
                .metrics()
                .await
                .values("pdproxy_worker_healthy")
                .len(),
            4
        );
        // This takes a place too, but no label, as nothing has answered there.
        assert_eq!(
            status_for(&pod, &loopback(free_ports(1)).to_string()).await,
            502
        );
        let metrics = pod.proxy.metrics().await;
        assert_eq!(metrics.values("pdproxy_worker_healthy").len(), 3);
        let busy = format!(
            "pdproxy_worker_healthy worker={}",
            pod.prefill[0].config.address()
        );
        assert_eq!(metrics.sum(&busy), 1.0);
    };
    tokio::select! {
        _ = pod.complete(true) => panic!("prefill has not answered"),
        () = flood => {}
    }
}

/// Defines both kinds of pool, and an account with the rights that the manifest gives.
async fn install(api: &ApiServer) {
    for (group, version) in [("k8s", "v1"), ("x-k8s", "v1alpha2")] {
        let name = format!("inferencepools.inference.networking.{group}.io");
        let schema = json!({"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": true}});
        let definition = json!({
            "apiVersion": "apiextensions.k8s.io/v1", "kind": "CustomResourceDefinition",
            "metadata": {"name": name, "annotations": {"api-approved.kubernetes.io": "unapproved, for a test"}},
            "spec": {
                "group": format!("inference.networking.{group}.io"), "scope": "Namespaced",
                "names": {"plural": "inferencepools", "kind": "InferencePool"},
                "versions": [{"name": version, "served": true, "storage": true, "schema": schema}],
            },
        });
        api.kubectl("create --filename -", &definition.to_string())
            .await;
        eventually("the kind is served", async || {
            let conditions = api.get(&format!("crd {name}")).await["status"]["conditions"].take();
            let is_established =
                |each: &Value| each["type"] == "Established" && each["status"] == "True";
            conditions
                .as_array()
                .is_some_and(|all| all.iter().any(is_established))
        })
        .await;
    }
    api.kubectl(
        &format!(
            "apply --filename {}",
            in_repository("deploy/llm-d/rbac.yaml")
        ),
        "",
    )
    .await;
}

async fn set_pool(api: &ApiServer, version: &str, name: &str, selector: Value) {
    let pool = json!({
        "apiVersion": format!("inference.networking.{version}"), "kind": "InferencePool",
        "metadata": {"name": name}, "spec": {"selector": selector},
    });
    api.kubectl("apply --filename -", &pool.to_string()).await;
}

async fn guarded(api: &ApiServer, flags: &str) -> Pod {
    let (mut command, token) = (
        sidecar(),
        api.kubectl("create token pdproxy-sidecar", "").await,
    );
    command.env("KUBECONFIG", api.config_for(token.trim(), api.port));
    let layout = Layout::new(
        Mode::NixlPull,
        &["--host 127.0.0.2", "--host 127.0.0.3"],
        &[""],
    );
    Pod::launch(
        command,
        layout,
        &format!("--enable-ssrf-protection {flags}"),
    )
    .await
}

async fn until_statuses(pod: &Pod, wanted: [u16; 2]) {
    let status = async |index: usize| {
        status_for(pod, &pod.prefill[index].config.address().to_string()).await
    };
    eventually(&format!("the statuses are {wanted:?}"), async || {
        [status(0).await, status(1).await] == wanted
    })
    .await;
}

#[tokio::test]
async fn only_the_pools_pods_get_prompts_as_the_pool_and_its_pods_change() {
    let Some(mut api) = ApiServer::without_chart().await else {
        return;
    };
    install(&api).await;
    let pod = guarded(&api, "--inference-pool=serving/chat").await;
    create_pod(
        &api,
        "inside",
        "node",
        json!({"app": "chat", "size": "small"}),
        &pod.prefill[0],
    )
    .await;
    create_pod(
        &api,
        "outside",
        "node",
        json!({"app": "other", "size": "small"}),
        &pod.prefill[1],
    )
    .await;
    set_pool(
        &api,
        "k8s.io/v1",
        "another",
        json!({"matchLabels": {"app": "other"}}),
    )
    .await;
    until_statuses(&pod, [403, 403]).await;
    pod.proxy.process.logs("serving/chat is missing").await;

    set_pool(
        &api,
        "k8s.io/v1",
        "chat",
        json!({"matchLabels": {"app": "chat", "size": "small"}}),
    )
    .await;
    until_statuses(&pod, [200, 403]).await;
    assert_eq!(pod.prefill[1].observed().connections.get(), 0);
    assert_eq!(status_for(&pod, "not an address").await, 403);
    // Any port of a pod may be named, and no request needs the header.
    assert_eq!(
        status_for(&pod, &format!("127.0.0.2:{}", free_ports(1))).await,
        502
    );
    assert_eq!(status_for(&pod, "").await, 200);

    set_pool(
        &api,
        "k8s.io/v1",
        "chat",
        json!({"matchLabels": {"size": "small"}}),
    )
    .await;
    until_statuses(&pod, [200, 200]).await;
    api.kubectl(r#"patch pod inside --subresource status --type merge --patch {"status":{"phase":"Failed"}}"#, "").await;
    until_statuses(&pod, [403, 200]).await;

    set_pool(&api, "x-k8s.io/v1alpha2", "older", json!({"app": "other"})).await;
    let flags = "--inference-pool-namespace=serving --inference-pool-name=older --pool-group=inference.networking.x-k8s.io";
    let older = guarded(&api, flags).await;
    until_statuses(&older, [403, 200]).await;
    api.kubectl(
        "delete inferencepools.inference.networking.x-k8s.io older",
        "",
    )
    .await;
    until_statuses(&older, [403, 403]).await;

    // It has no rights in that namespace, so it never learns of any pod.
    let blind = guarded(&api, "--inference-pool=chat").await;
    assert_eq!(blind.complete(false).await.status, 503);
    blind.proxy.process.logs("watch_pool failed").await;

    api.kill();
    pod.proxy
        .process
        .logs("failed, and known workers go on serving")
        .await;
    until_statuses(&pod, [403, 200]).await;
}
