//! Keys and TLS.

use std::fs;

use crate::support::{netns::Netns, *};

const BODY: &str = r#"{"prompt":"a private prompt"}"#;

#[tokio::test]
async fn the_worker_key_goes_on_every_call_from_a_flag_a_file_or_the_environment() {
    let folder = tempfile::tempdir().unwrap();
    let file = folder.path().join("key");
    fs::write(&file, "\u{feff}s3cret\r\n").unwrap();
    let mut from_environment = binary();
    from_environment.env("PDPROXY_API_KEY", "s3cret");
    for (command, flags) in [
        (binary(), "--api-key s3cret".to_owned()),
        (binary(), format!("--api-key-file {}", file.display())),
        (from_environment, String::new()),
    ] {
        // These workers want the key on health checks too.
        let layout = Layout::new(Mode::Write, &["--api-key s3cret"], &["--api-key s3cret"]);
        let cluster = Cluster::launch(command, layout, &format!("{flags} --log-level debug"))
            .await
            .ready()
            .await;
        cluster.decode[0].fail_once(Fault::InternalError);
        cluster
            .proxy
            .send(COMPLETIONS, &[("authorization", "Bearer theirs")], BODY)
            .await
            .generated()
            .await;
        cluster.proxy.process.logs("answered 500").await;
        let log = cluster.proxy.process.log();
        assert!(
            ["s3cret", "theirs", "private prompt"]
                .iter()
                .all(|secret| !log.contains(secret)),
            "{log}"
        );
    }
}

#[tokio::test]
async fn the_client_key_guards_all_but_the_probes_and_never_reaches_a_worker() {
    let cluster = pair(Mode::Read, "--client-api-key open-sesame").await;
    for line in [
        COMPLETIONS,
        "GET /v1/models",
        "GET /workers",
        "POST /tokenize",
    ] {
        for headers in [
            &[][..],
            &[("authorization", "Bearer open-sesamE")],
            &[("authorization", "open-sesame")],
        ] {
            cluster
                .proxy
                .send(line, headers, BODY)
                .await
                .error(401)
                .await;
        }
        for header in [
            ("authorization", "bearer open-sesame"),
            ("x-api-key", "open-sesame"),
        ] {
            assert_eq!(cluster.proxy.send(line, &[header], BODY).await.status, 200);
        }
    }
    for path in ["/health", "/liveness", "/readiness", "/health_generate"] {
        let reply = cluster.proxy.get(path).await;
        assert!(reply.status == 200 && !reply.text().await.contains("127.0.0.1"));
    }
    for leg in cluster.workers().flat_map(legs) {
        assert!(!format!("{leg:?}").contains("sesame"));
    }
}

#[tokio::test]
async fn tls_works_on_both_sides() {
    let identity = Identity::generate();
    let (cert, key) = (identity.path("cert"), identity.path("key"));
    let flags = format!(
        "--tls-cert-path {cert} --tls-key-path {key} --worker-tls --worker-ca-path {cert} --client-timeout-secs 2"
    );
    let cluster = Cluster::launch(binary(), identity.workers(), &flags)
        .await
        .ready()
        .await;

    let connector = tokio_rustls::TlsConnector::from(identity.client.clone());
    let stream = connector.connect(
        "127.0.0.1".try_into().unwrap(),
        raw(cluster.proxy.ports.clients, "").await,
    );
    let mut client = Client::over(stream.await.unwrap()).await.unwrap();
    for stream in [true, false] {
        let body = request_body(Api::Completions, &"long ".repeat(100_000), 500, stream);
        let generated = client
            .send(COMPLETIONS, &[], body.to_string())
            .await
            .unwrap()
            .generated()
            .await;
        assert_eq!(generated.text, expected_text(Api::Completions, &body, 500));
    }
    for not_tls in ["GET /health HTTP/1.1\r\n\r\n", ""] {
        assert!(
            !until_closed(raw(cluster.proxy.ports.clients, not_tls).await)
                .await
                .contains("HTTP")
        );
    }
}

#[tokio::test]
async fn sighup_reads_the_keys_and_the_certificate_again_and_cuts_no_stream() {
    let (old, new) = (Identity::generate(), Identity::generate());
    let [cert, key, clients, workers] =
        ["cert", "key", "clients", "workers"].map(|name| old.path(name));
    fs::write(&clients, "old\n")
        .and(fs::write(&workers, "old\n"))
        .unwrap();
    let flags = format!(
        "--tls-cert-path {cert} --tls-key-path {key} --client-api-key-file {clients} --api-key-file {workers}"
    );
    let cluster = cluster(Mode::Write, &[""], &["--step-ms 20"], &flags).await;
    let ask = async |trusted: &Identity, key: &str, tokens| {
        let connector = tokio_rustls::TlsConnector::from(trusted.client.clone());
        let stream = connector.connect(
            "127.0.0.1".try_into().unwrap(),
            raw(cluster.proxy.ports.clients, "").await,
        );
        let body = request_body(Api::Completions, "a", tokens, true).to_string();
        let mut client = Client::over(stream.await.unwrap()).await.unwrap();
        client
            .send(COMPLETIONS, &[("x-api-key", key)], body)
            .await
            .unwrap()
    };
    let stream = ask(&old, "old", 100).await;

    fs::write(&clients, "\u{feff}new\r\n\r\nnewer\r\n")
        .and(fs::write(&workers, "new"))
        .unwrap();
    fs::copy(new.path("cert"), &cert).unwrap();
    cluster.proxy.process.signal(Signal::HUP);
    cluster
        .proxy
        .process
        .logs("stay as they were: --tls-cert-path and --tls-key-path")
        .await;
    assert_eq!(ask(&old, "old", 1).await.status, 200);

    fs::copy(new.path("key"), &key).unwrap();
    cluster.proxy.process.signal(Signal::HUP);
    cluster.proxy.process.logs("were read again").await;
    for (key, status) in [("old", 401), ("new", 200), ("newer", 200)] {
        assert_eq!(ask(&new, key, 1).await.status, status);
    }
    assert_eq!(
        last_leg(&cluster.decode[0]).header("authorization"),
        Some("Bearer new")
    );
    assert_eq!(stream.generated().await.ending, Ending::Finished);

    let (worker, proxy) = (
        cluster.decode[0].config.address(),
        cluster.proxy.ports.clients,
    );
    run(
        command(&format!(
            "{BINARY} drain {worker} --wait --proxy https://{proxy} --ca-path {cert}"
        )),
        "",
    )
    .await;
}

/// The version of HTTP and the status that curl gets for a completion. They are `0 000` if it is refused.
async fn curl(proxy: &Proxy, options: &str) -> String {
    let script = format!(
        "curl --silent --output /dev/null --write-out '%{{http_version}} %{{http_code}}' --noproxy '*' \
         --data '{BODY}' {options} https://{}/v1/completions || true",
        proxy.ports.clients
    );
    run(command("sh"), &script).await
}

#[tokio::test]
async fn clients_and_the_proxy_present_certificates_which_are_read_again_when_they_change() {
    if !has_programs(&["curl"]) {
        return;
    }
    let [own, workers, client, stranger] = [(); 4].map(|()| Identity::generate());
    let pair_of = |prefix: &str, identity: &Identity, suffix: &str| {
        let (cert, key) = (identity.path("cert"), identity.path("key"));
        format!("--{prefix}cert{suffix} {cert} --{prefix}key{suffix} {key}")
    };
    let flags = format!(
        "{} --tls-client-ca-path {} --worker-tls --worker-ca-path {} {}",
        pair_of("tls-", &own, "-path"),
        client.path("cert"),
        workers.path("cert"),
        pair_of("worker-", &stranger, "-path"),
    );
    let mut layout = workers.workers();
    (layout.0.iter_mut()).for_each(|config| config.tls = Some(workers.strict_server.clone()));
    let cluster = Cluster::launch(binary(), layout, &flags).await;
    let (proxy, trust) = (&cluster.proxy, format!("--cacert {}", own.path("cert")));
    let as_client = format!("{trust} {}", pair_of("", &client, ""));
    for refused in [
        trust.clone(),
        format!("{trust} {}", pair_of("", &stranger, "")),
    ] {
        assert!(curl(proxy, &refused).await.ends_with(" 000"), "{refused}");
    }
    proxy
        .until_metric("pdproxy_worker_state state=starting", 2.0)
        .await;
    assert_eq!(curl(proxy, &as_client).await, "2 503");

    for name in ["cert", "key"] {
        fs::copy(workers.path(name), stranger.path(name)).unwrap();
    }
    cluster.until_all_serve().await;
    assert_eq!(curl(proxy, &as_client).await, "2 200");
    assert_eq!(
        curl(proxy, &format!("{as_client} --http1.1")).await,
        "1.1 200"
    );

    let (worker, address) = (cluster.decode[0].config.address(), proxy.ports.clients);
    let files = format!(
        "--ca-path {} {}",
        own.path("cert"),
        pair_of("", &client, "-path")
    );
    run(
        command(&format!(
            "{BINARY} drain {worker} --proxy https://{address} {files}"
        )),
        "",
    )
    .await;
}

#[tokio::test]
async fn a_worker_with_an_untrusted_certificate_gets_nothing() {
    let (theirs, trusted) = (Identity::generate(), Identity::generate());
    let flags = format!("--worker-tls --worker-ca-path {}", trusted.path("cert"));
    let cluster = Cluster::launch(binary(), theirs.workers(), &flags).await;
    cluster.proxy.process.logs("the TLS handshake failed").await;
    assert_eq!(cluster.proxy.get("/health").await.status, 503);
    assert!(
        cluster
            .workers()
            .all(|sim| sim.observed().health_checks.get() == 0)
    );
}

#[tokio::test]
async fn an_engine_adds_itself_only_from_a_network_in_admin_allow() {
    if privileged().is_none() {
        return;
    }
    let host = Netns::create();
    host.run("ip address add 10.9.0.1/32 dev lo; ip address add 10.8.0.1/32 dev lo");
    let _inside = host.enter();
    // On this listener, IPv4 callers have IPv4-mapped addresses.
    let flags = "--kv-connector nixl --vllm-pd-disaggregation --host :: --admin-allow fd00::/64 10.9.0.0/24";
    let proxy = proxy(flags).await;
    let engine = Sim::start(worker(Role::Decode, Mode::NixlPull, "")).unwrap();
    let url = format!("http://{}", engine.config.address());
    let body = json!({"url": url, "worker_type": "decode"}).to_string();
    // A connection to one of the host's own addresses also comes from that address.
    let add_from = async |address: [u8; 4], headers: &[(&str, &str)]| {
        let client = Client::connect((address, proxy.ports.clients.port()).into()).await;
        client
            .unwrap()
            .send("POST /workers", headers, body.clone())
            .await
            .unwrap()
    };

    let refusal = add_from([10, 8, 0, 1], &[]).await.error(403).await;
    assert!(refusal.contains("--admin-allow"), "{refusal}");
    let browser = [("origin", "https://page.example")];
    add_from([10, 9, 0, 1], &browser).await.error(403).await;
    assert!(workers(&proxy).await.is_empty());

    assert_eq!(add_from([10, 9, 0, 1], &[]).await.status, 200);
    until_state(&proxy, &engine, "healthy").await;
}

/// Makes a certificate and its key as most people do.
async fn openssl(folder: &std::path::Path, flags: &str) {
    let mut openssl = command(&format!(
        "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -subj /CN=worker -out cert -keyout key {flags}"
    ));
    openssl.current_dir(folder);
    run(openssl, "").await;
}

#[tokio::test]
async fn a_certificate_from_openssl_req_is_its_own_authority_also_in_a_bundle_with_byte_order_marks()
 {
    if !has_programs(&["openssl"]) {
        return;
    }
    let (mut identity, other) = (Identity::generate(), Identity::generate());
    openssl(identity.folder.path(), "-nodes").await;
    identity.serve_from_files();
    let text = |identity: &Identity| fs::read_to_string(identity.path("cert")).unwrap();
    let bundle = format!("\u{feff}{}\u{feff}{}", text(&identity), text(&other));
    let bundle = file_with(bundle.replace('\n', "\r\n"));
    let flags = format!("--worker-tls --worker-ca-path {}", bundle.path().display());
    for workers in [identity.workers(), other.workers()] {
        let cluster = Cluster::launch(binary(), workers, &flags)
            .await
            .ready()
            .await;
        cluster.assert_serves(Api::Chat, true).await;
    }

    let flags = format!("--worker-tls --worker-ca-path {}", other.path("cert"));
    let strangers = Cluster::launch(binary(), identity.workers(), &flags).await;
    strangers.proxy.process.logs("is not ready yet").await;
    assert_eq!(strangers.proxy.metric("pdproxy_worker_healthy").await, 0.0);
}

#[tokio::test]
async fn an_encrypted_key_is_refused_as_such() {
    if !has_programs(&["openssl"]) {
        return;
    }
    let folder = tempfile::tempdir().unwrap();
    openssl(folder.path(), "-passout pass:secret").await;
    let flags = format!(
        "--tls-cert-path {0}/cert --tls-key-path {0}/key --kv-events-bytes 256Mi",
        folder.path().display()
    );
    let mut proxy = Proxy::spawn(binary(), Ports::free(), &flags);
    assert!(!proxy.process.exit().await.success());
    assert!(proxy.process.log().contains("the key is encrypted"));
}
