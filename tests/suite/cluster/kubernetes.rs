//! Several daemons with one fleet, under the chart's arguments and RBAC.

use std::{cell::Cell, time::Instant};

use crate::support::{
    api_server::{ApiServer, kubeconfig},
    *,
};

pub fn start(role: Role, daemon: &Proxy) -> Sim {
    Sim::start(SimConfig {
        register: Some(daemon.ports.discovery),
        ..worker(role, Mode::Write, "--step-ms 2")
    })
    .unwrap()
}

pub async fn assert_serves(daemon: &Proxy) {
    let body = request_body(Api::Chat, &fastrand::u64(..).to_string(), 5, true);
    let generated = daemon
        .post("/v1/chat/completions", &body)
        .await
        .generated()
        .await;
    assert_eq!(
        (generated.text, generated.ending),
        (expected_text(Api::Chat, &body, 5), Ending::Finished)
    );
}

pub async fn until_healthy(daemons: &[&Proxy], workers: usize) {
    for daemon in daemons {
        daemon
            .until_metric("pdproxy_worker_healthy", workers as f64)
            .await;
    }
}

async fn until_used(sim: &Sim) {
    until_legs(sim, legs(sim).len() + 3).await;
}

fn probers(sim: &Sim) -> Vec<String> {
    sim.observed()
        .probers
        .lock()
        .unwrap()
        .iter()
        .cloned()
        .collect()
}

#[tokio::test]
async fn no_request_fails_when_a_daemon_dies_and_the_api_server_restarts() {
    let Some(mut api) = ApiServer::with_chart("").await else {
        return;
    };
    let (a, b, c) = tokio::join!(
        api.daemon("a", Ports::free()),
        api.daemon("b", Ports::free()),
        api.daemon("c", Ports::free())
    );
    let (prefill_a, decode_b) = (start(Role::Prefill, &a), start(Role::Decode, &b));
    let (prefill_c, mut decode_c) = (start(Role::Prefill, &c), start(Role::Decode, &c));
    until_healthy(&[&a, &b, &c], 4).await;
    for daemon in [&a, &b, &c] {
        assert_serves(daemon).await;
        daemon.until_metric("pdproxy_peers_connected", 2.0).await;
    }
    assert_eq!(
        api.get("leases").await["items"].as_array().unwrap().len(),
        3
    );

    let (is_over, served) = (Cell::new(false), Cell::new(0));
    let load = async |daemon| {
        while !is_over.get() {
            assert_serves(daemon).await;
            served.update(|count| count + 1);
        }
    };
    let events = async {
        eventually("each has been probed a few times", async || {
            decode_c.observed().health_checks.get() > 5
        })
        .await;
        assert_eq!(
            [&prefill_a, &decode_b, &prefill_c, &decode_c].map(probers),
            [["a"], ["b"], ["c"], ["c"]]
        );

        c.process.signal(Signal::KILL);
        eventually("the others probe its workers", async || {
            probers(&decode_c) == ["a", "b", "c"]
        })
        .await;
        a.until_metric("pdproxy_daemons", 2.0).await;
        tokio::join!(until_used(&prefill_c), until_used(&decode_c));

        // For longer than a Lease lasts, nobody is taken for dead, and so nobody is probed by all.
        api.kill();
        eventually("writes have failed for a while", async || {
            a.metric("pdproxy_kubernetes_errors_total operation=write_lease")
                .await
                >= 5.0
        })
        .await;
        assert_eq!(
            (a.metric("pdproxy_daemons").await, probers(&decode_b)),
            (2.0, vec!["b".to_owned()])
        );
        until_healthy(&[&a, &b], 4).await;
        api.start().await;

        let late = start(Role::Decode, &b);
        until_healthy(&[&a, &b], 5).await;
        let (began, later) = (Instant::now(), start(Role::Prefill, &a));
        until_healthy(&[&a, &b], 6).await;
        println!("a new worker served everywhere after {:?}", began.elapsed());
        is_over.set(true);
        [late, later]
    };
    let (newcomers, ..) = tokio::join!(events, load(&a), load(&b));
    println!("{} requests were served", served.get());

    // A daemon that starts now finds the dead one's workers too, and all let go of one that dies.
    let d = api.daemon("d", Ports::free()).await;
    until_healthy(&[&d], 6).await;
    decode_c.kill();
    for daemon in [&a, &b, &d] {
        eventually("it is gone", async || workers(daemon).await.len() == 5).await;
        assert!(
            !daemon
                .metrics()
                .await
                .0
                .contains(&decode_c.config.address().to_string())
        );
    }
    for sim in [&prefill_a, &decode_b, &prefill_c, &decode_c]
        .into_iter()
        .chain(&newcomers)
    {
        assert_eq!(sim.observed().take_violations(), [""; 0]);
    }
}

#[tokio::test]
async fn a_daemons_word_is_followed_and_a_bad_lease_harms_nobody() {
    let Some(api) = ApiServer::with_chart("").await else {
        return;
    };
    let (a, b) = tokio::join!(
        api.daemon("a", Ports::free()),
        api.daemon("b", Ports::free())
    );
    let (_prefill, decode) = (start(Role::Prefill, &a), start(Role::Decode, &b));
    until_healthy(&[&a, &b], 2).await;
    assert_serves(&a).await;
    eventually("its load report has come", async || {
        a.metrics()
            .await
            .values("pdproxy_slot_kv_usage_ratio role=decode")
            .len()
            == 1
    })
    .await;
    assert_eq!(probers(&decode), ["b"]);

    decode.fail(Fault::Unhealthy).await;
    a.until_metric(
        "pdproxy_worker_state state=down cause=its_daemon_says_so",
        1.0,
    )
    .await;
    decode.heal();
    until_state(&a, &decode, "healthy").await;
    for (action, state) in [("drain", "drained"), ("undrain", "healthy")] {
        b.send(
            &format!("POST /workers/http://{}/{action}", decode.config.address()),
            &[],
            "",
        )
        .await;
        until_state(&a, &decode, state).await;
    }

    // The surge: the successor serves the other node's workers at once, and carries on the Lease.
    let holder = async || api.get("lease pdproxy.a").await["spec"]["holderIdentity"].take();
    let (first_holder, successor) = (holder().await, api.daemon("a", a.ports).await);
    a.process.logs("another process has the ports").await;
    assert_serves(&successor).await;
    eventually("the Lease has a new holder", async || {
        holder().await != first_holder
    })
    .await;
    assert_serves(&b).await;

    let genuine = api.get("lease pdproxy.b").await;
    let record = genuine["metadata"]["annotations"]["pdproxy/record"]
        .as_str()
        .unwrap();
    let elsewhere = record.replace(
        &format!(":{}", decode.config.port),
        &format!(":{}", free_ports(1)),
    );
    for (name, text, renewed) in [
        ("junk", "{".to_owned(), genuine["spec"]["renewTime"].clone()),
        (
            "future",
            elsewhere.replace("\"version\":1", "\"version\":2"),
            genuine["spec"]["renewTime"].clone(),
        ),
        (
            "forged",
            elsewhere.replace("\"host\":\"127.0.0.1", "\"host\":\"x___decode_addr_y"),
            genuine["spec"]["renewTime"].clone(),
        ),
        (
            "ancient",
            r#"{"version":1}"#.to_owned(),
            json!("2020-01-01T00:00:00.000000Z"),
        ),
    ] {
        let lease = json!({
            "apiVersion": "coordination.k8s.io/v1", "kind": "Lease", "spec": {"renewTime": renewed, "leaseDurationSeconds": 600},
            "metadata": {"name": name, "labels": {"pdproxy/fleet": "pdproxy"}, "annotations": {"pdproxy/record": text}},
        });
        api.kubectl("create --filename -", &lease.to_string()).await;
    }
    b.until_metric(
        "pdproxy_registrations_rejected_total reason=invalid_lease",
        3.0,
    )
    .await;
    assert_eq!(workers(&b).await.len(), 2);
    assert_serves(&b).await;
    eventually("the ancient Lease is deleted", async || {
        !api.kubectl("get leases", "").await.contains("ancient")
    })
    .await;
    assert_eq!(b.metric("pdproxy_kubernetes_errors_total").await, 0.0);
}

/// Creates the Lease of a daemon that last renewed it `age` ago, and had this one worker.
async fn create_dead_lease(api: &ApiServer, name: &str, age: &str, worker: Value) {
    let mut date = command("date --utc +%FT%T.000000Z");
    date.arg(format!("--date={age} ago"));
    let record = json!({"version": 1, "workers": [worker]}).to_string();
    let lease = json!({
        "apiVersion": "coordination.k8s.io/v1", "kind": "Lease",
        "spec": {"renewTime": run(date, "").await.trim(), "leaseDurationSeconds": 8},
        "metadata": {"name": name, "labels": {"pdproxy/fleet": "pdproxy"}, "annotations": {"pdproxy/record": record}},
    });
    api.kubectl("create --filename -", &lease.to_string()).await;
}

#[tokio::test]
async fn a_lease_has_an_owner_and_only_a_recent_ones_unchanged_workers_are_adopted() {
    let Some(api) = ApiServer::with_chart("").await else {
        return;
    };
    let a = api.daemon("a", Ports::free()).await;
    let genuine = start(Role::Decode, &a);
    eventually("the Lease lists a healthy worker", async || {
        api.get("leases")
            .await
            .to_string()
            .contains(r#"\"answers\":true"#)
    })
    .await;
    let metadata = api.get("lease pdproxy.a").await["metadata"].take();
    let uid = api.get("serviceaccount pdproxy").await["metadata"]["uid"].take();
    assert_eq!(
        metadata["ownerReferences"],
        json!([{"apiVersion": "v1", "kind": "ServiceAccount", "name": "pdproxy", "uid": uid}])
    );

    // The first daemon would delete the old Lease before the second could read it.
    drop(a);
    api.kubectl("delete lease pdproxy.a", "").await;
    let record = metadata["annotations"]["pdproxy/record"].as_str().unwrap();
    let moved_to = |sim: &Sim| {
        let [from, to] = [&genuine, sim].map(|sim| format!(":{}", sim.config.port));
        serde_json::from_str::<Value>(&record.replace(&from, &to)).unwrap()["workers"][0].take()
    };
    let a_day_old = "--uptime-ms 86400000";
    let [old, recent] =
        [a_day_old; 2].map(|flags| Sim::start(worker(Role::Decode, Mode::Write, flags)).unwrap());
    create_dead_lease(&api, "old", "2 hours", moved_to(&old)).await;
    create_dead_lease(&api, "recent", "5 minutes", moved_to(&recent)).await;

    // Leases are listed by name, so the old one has been read when the recent one's worker is in.
    let b = api.daemon("b", Ports::free()).await;
    until_state(&b, &recent, "healthy").await;
    assert_eq!((workers(&b).await.len(), probers(&old).len()), (1, 0));

    // These addresses have gone to another model, and to a new process in the other role.
    let reused = [
        (Role::Decode, &*format!("{a_day_old} --model other")),
        (Role::Prefill, ""),
    ]
    .map(|(role, flags)| Sim::start(worker(role, Mode::Write, flags)).unwrap());
    for (name, sim) in ["model", "role"].into_iter().zip(&reused) {
        create_dead_lease(&api, name, "5 minutes", moved_to(sim)).await;
    }
    let assert_unused = async |daemon: &Proxy| {
        for sim in &reused {
            let checks = || sim.observed().health_checks.get();
            let before = checks();
            eventually("it has passed some probes", async || checks() >= before + 6).await;
        }
        assert_eq!(daemon.metric("pdproxy_worker_healthy").await, 1.0);
    };
    assert_unused(&b).await;
    let successor = api.daemon("b", b.ports).await;
    b.process.logs("another process has the ports").await;
    drop(b);
    assert_unused(&successor).await;
}

#[tokio::test]
async fn the_log_says_why_the_api_server_cannot_be_reached() {
    let (folder, mut command) = (tempfile::tempdir().unwrap(), binary());
    let closed = kubeconfig(folder.path(), free_ports(1), "none", None);
    command.env("KUBECONFIG", closed);
    let flags = "--ebpf off --kubernetes-fleet fleet --node-name a";
    let proxy = Proxy::spawn(command, Ports::free(), flags);
    proxy.process.logs("(Connect): Connection refused").await;
}
