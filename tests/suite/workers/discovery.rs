//! How workers join and leave the fleet.

use crate::support::*;

#[tokio::test]
async fn a_worker_gets_traffic_only_once_its_health_answers() {
    let cluster = Cluster::launch(
        binary(),
        Layout::new(Mode::Read, &[""], &["--fault unhealthy"]),
        "--health-check-interval-secs 3600",
    )
    .await;
    until_state(&cluster.proxy, &cluster.prefill[0], "healthy").await;
    eventually("decode has been probed again", async || {
        cluster.decode[0].observed().health_checks.get() >= 2
    })
    .await;
    until_state(&cluster.proxy, &cluster.decode[0], "starting").await;
    let reply = cluster.complete(false).await;
    assert_eq!(reply.header("retry-after"), Some("1"));
    assert!(reply.error(503).await.contains("no healthy decode workers"));
    assert_eq!(leg_count(&cluster.prefill) + leg_count(&cluster.decode), 0);

    cluster.decode[0].heal();
    cluster.until_all_serve().await;
    cluster.assert_serves(Api::Completions, false).await;
}

#[tokio::test]
async fn a_worker_outlives_two_missed_beats_and_then_expires_without_cutting_its_stream() {
    let cluster = cluster(Mode::Read, &[""], &["--step-ms 50"], "").await;
    let mut stream = cluster
        .proxy
        .post(
            "/v1/completions",
            &request_body(Api::Completions, "a", 100_000, true),
        )
        .await;
    cluster.decode[0].fail(Fault::NoHeartbeat).await;
    let last_beat = std::time::Instant::now();
    drop(register(&cluster.proxy, &cluster.decode[0].config.registration()).await);

    eventually("decode has expired", async || {
        workers(&cluster.proxy).await.len() == 1
    })
    .await;
    assert!(last_beat.elapsed().as_secs_f64() > 9.0);
    assert_eq!(cluster.proxy.get("/readiness").await.status, 503);
    assert_eq!(
        cluster
            .proxy
            .metrics()
            .await
            .values("pdproxy_inflight_requests role=decode"),
        [0.0; 0]
    );
    let generated = cluster.decode[0].observed().tokens_generated.get();
    let mut relayed = 0;
    while relayed <= generated + 2 {
        relayed += stream
            .chunk()
            .await
            .unwrap()
            .unwrap()
            .windows(6)
            .filter(|bytes| bytes == b"\"text\"")
            .count() as u64;
    }

    cluster.decode[0].heal();
    cluster.until_all_serve().await;
}

#[tokio::test]
async fn a_fleet_changes_mode_and_shape_without_a_restart() {
    let mut cluster = pair(Mode::Read, "").await;
    let reconfigure = |sim: &mut Sim, flags| {
        let (port, register) = (sim.config.port, sim.config.register);
        sim.config = SimConfig {
            port,
            register,
            ..worker(sim.config.role, Mode::Write, flags)
        };
        sim.restart().unwrap();
    };
    reconfigure(&mut cluster.prefill[0], "--dp 2");
    let reason = async || cluster.proxy.get("/readiness").await.json().await["reason"].take();
    eventually("the modes differ", async || {
        reason().await == "prefill runs WRITE but decode runs READ"
    })
    .await;
    assert!(
        cluster
            .complete(true)
            .await
            .error(503)
            .await
            .contains("prefill runs WRITE but decode runs READ")
    );

    reconfigure(&mut cluster.decode[0], "--tp 2");
    cluster.proxy.until_status("/readiness", 200).await;
    cluster.assert_serves(Api::Chat, true).await;
    assert_eq!(workers(&cluster.proxy).await.len(), 3);
}

#[tokio::test]
async fn a_mixed_fleet_pairs_like_with_like_and_uses_every_worker() {
    let mut layout = Layout::new(Mode::Read, &[""], &["", ""]);
    layout
        .0
        .extend(Layout::new(Mode::Write, &["--tp 2"], &["", "--tp 4", "--tp 3"]).0);
    let cluster = Cluster::launch(binary(), layout, "").await.ready().await;
    for _ in 0..8 {
        cluster.assert_serves(Api::Completions, false).await;
    }
    // TP 3 and TP 2 cannot transfer.
    assert_eq!(
        cluster
            .decode
            .iter()
            .map(|sim| legs(sim).len())
            .collect::<Vec<_>>(),
        [2, 2, 2, 2, 0]
    );
}

#[tokio::test]
async fn a_bad_registration_is_counted_logged_once_and_harms_nobody() {
    let cluster = pair(Mode::Read, "").await;
    let mut bad = cluster.decode[0].config.registration();
    bad["zmq_address"] = "host:x\r\nX-Evil: 1___decode_addr_,handshake:1,notify:2".into();
    let mut socket = register(&cluster.proxy, &bad).await;
    for payload in [
        &rmp_serde::to_vec(&bad).unwrap()[..],
        b"\xc1junk",
        b"",
        &[0x91; 4000],
    ] {
        socket.send(payload).await.unwrap();
    }
    cluster
        .proxy
        .until_metric("pdproxy_registrations_rejected_total reason=invalid", 5.0)
        .await;
    cluster
        .proxy
        .process
        .logs("the payload is not a msgpack map")
        .await;
    let log = cluster.proxy.process.log();
    assert_eq!(log.matches("zmq_address has a host").count(), 1, "{log}");
    assert!(!log.contains("Evil"));
    cluster.assert_serves(Api::Completions, true).await;
}

#[tokio::test]
async fn junk_http_and_huge_frames_on_the_discovery_port_harm_nothing() {
    let cluster = pair(Mode::Read, "").await;
    let address = cluster.proxy.ports.discovery;
    until_closed(raw(address, "GET / HTTP/1.1\r\n\r\n").await).await;
    until_closed(raw(address, [0xff; 500]).await).await;
    let huge = (1u64 << 45).to_be_bytes();
    for frames in [
        [&[0x02][..], &huge].concat(),
        [&[0x06][..], &huge].concat(),
        b"\x01\x01x".repeat(100),
    ] {
        let mut socket = Zmtp::dealer(address).await.unwrap();
        socket.send_raw(&frames).await.unwrap();
        socket.closed().await;
    }
    cluster
        .proxy
        .until_metric("pdproxy_registrations_rejected_total reason=protocol", 5.0)
        .await;
    cluster.assert_serves(Api::Completions, true).await;
}

#[tokio::test]
async fn only_allowed_networks_may_register() {
    let proxy = proxy("--discovery-allow 10.0.0.0/8 127.0.0.2").await;
    let payload = worker(Role::Prefill, Mode::Read, "").registration();
    assert!(Zmtp::dealer(proxy.ports.discovery).await.is_err());
    proxy
        .until_metric(
            "pdproxy_registrations_rejected_total reason=not_allowed",
            1.0,
        )
        .await;

    let proxy = crate::support::proxy("--discovery-allow 10.0.0.0/8 127.0.0.1").await;
    let _socket = register(&proxy, &payload).await;
    proxy.until_metric("pdproxy_registrations_total", 1.0).await;
}

#[tokio::test]
async fn workers_and_registration_connections_are_bounded_and_leave_nothing_open() {
    let proxy = proxy("--max-workers 2").await;
    let mut sockets = Vec::new();
    for _ in 0..4 {
        sockets.push(
            register(
                &proxy,
                &worker(Role::Prefill, Mode::Read, "").registration(),
            )
            .await,
        );
    }
    assert!(Zmtp::dealer(proxy.ports.discovery).await.is_err());
    proxy
        .until_metric(
            "pdproxy_registrations_rejected_total reason=too_many_workers",
            2.0,
        )
        .await;
    proxy
        .until_metric(
            "pdproxy_registrations_rejected_total reason=too_many_connections",
            1.0,
        )
        .await;
    assert_eq!(workers(&proxy).await.len(), 2);

    let open = proxy.process.descriptors();
    sockets.clear();
    eventually("their descriptors are closed", async || {
        proxy.process.descriptors() <= open - 4 * 3
    })
    .await;
}

#[tokio::test]
async fn workers_whose_ports_overlap_are_named_with_the_cure() {
    let proxy = proxy("").await;
    let [prefill, decode] = [Role::Prefill, Role::Decode].map(|role| SimConfig {
        handshake_port: 6301,
        notify_port: 61005,
        ..worker(role, Mode::Write, "--tp 4")
    });
    let _sockets = (
        register(&proxy, &prefill.registration()).await,
        register(&proxy, &decode.registration()).await,
    );
    let warning = format!(
        "its notify_port 61005 overlaps the notify_port 61005 of {}",
        decode.address()
    );
    proxy
        .process
        .logs(&format!("worker {}: {warning}", prefill.address()))
        .await;

    let listed = workers(&proxy)
        .await
        .into_iter()
        .find(|worker| worker["worker_type"] == "prefill")
        .unwrap();
    let text = listed["warnings"][1].as_str().unwrap();
    assert!(
        text.starts_with(&warning) && text.ends_with("at least 4 apart"),
        "{text}"
    );
}
