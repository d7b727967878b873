//! With default settings, no caller learns what belongs to another or to the fleet.

use crate::{
    sharing::tenants::{TenantsFile, ask_as},
    sidecar::pod::Pod,
    support::{netns::Netns, *},
};

const TENANTS: &str = r#"
[tenants.a]
keys = ["a"]

[tenants.limited]
keys = ["limited"]
models = ["sim"]

[tenants.b]
keys = ["b"]

[tenants.left]
keys = ["left"]
shared_cache = "team"

[tenants.right]
keys = ["right"]
shared_cache = "team"
"#;

async fn with_tenants(mode: Mode, worker: &str, flags: &str) -> (Cluster, TenantsFile) {
    let file = TenantsFile::new(TENANTS);
    let flags = format!("{} {flags}", file.flag());
    (cluster(mode, &[worker], &[worker], &flags).await, file)
}

#[tokio::test]
async fn a_tenant_finds_anothers_prompt_cached_only_if_they_share_a_cache() {
    let (cluster, _file) = with_tenants(Mode::NixlPull, CACHE, "").await;
    let body = request_body(Api::Completions, &"word".repeat(160), 1, false);
    for (key, cached) in [("a", 0), ("a", 160), ("b", 0), ("left", 0), ("right", 160)] {
        let answer = ask_as(&cluster.proxy, key, Api::Completions, &body)
            .await
            .json()
            .await;
        assert_eq!(
            answer["usage"]["prompt_tokens_details"]["cached_tokens"], cached,
            "{key}"
        );
    }
}

#[tokio::test]
async fn a_media_id_names_other_media_for_each_tenant() {
    let (cluster, _file) = with_tenants(Mode::NixlPull, "", "").await;
    let part = json!({"type": "image_url", "image_url": {"url": "data:,A"}, "uuid": "photo-1"});
    let body = json!({"messages": [{"role": "user", "content": [part]}]});
    let id_for = async |key| {
        ask_as(&cluster.proxy, key, Api::Chat, &body)
            .await
            .generated()
            .await;
        let [id, on_decode] = [&cluster.prefill[0], &cluster.decode[0]]
            .map(|sim| last_leg(sim).json()["messages"][0]["content"][0]["uuid"].take());
        assert!(id.is_string() && id == on_decode);
        id
    };
    assert_eq!(id_for("a").await, id_for("a").await);
    assert_ne!(id_for("a").await, id_for("b").await);
    assert_eq!(id_for("left").await, id_for("right").await);
}

#[tokio::test]
async fn a_stored_response_exists_only_for_its_tenant() {
    let (cluster, _file) = with_tenants(Mode::Write, "", "").await;
    let stored = ask_as(&cluster.proxy, "a", Api::Responses, &json!({"input": "a"})).await;
    let id = stored.json().await["id"].as_str().unwrap().to_owned();
    let statuses = async |key, id: &str| {
        let follow_up = json!({"input": "b", "previous_response_id": id}).to_string();
        let mut statuses = Vec::new();
        for (line, body) in [
            (format!("GET /v1/responses/{id}"), String::new()),
            (format!("POST /v1/responses/{id}/cancel"), String::new()),
            ("POST /v1/responses".to_owned(), follow_up),
        ] {
            statuses.push(
                cluster
                    .proxy
                    .send(&line, &[("x-api-key", key)], body)
                    .await
                    .status,
            );
        }
        statuses
    };
    assert_eq!(statuses("a", &id).await, [200; 3]);
    for spelling in [id.clone(), id.replace("-t", "-%74"), id.replace("-t", "-")] {
        assert_eq!(statuses("b", &spelling).await, [404; 3], "{spelling}");
    }

    // An id from before tenants were marked.
    let earlier = json!({"input": "a", "request_id": "resp_earlier"}).to_string();
    let mut direct = Client::connect(cluster.decode[0].config.address())
        .await
        .unwrap();
    let as_json = [("content-type", "application/json")];
    direct
        .send("POST /v1/responses", &as_json, earlier)
        .await
        .unwrap()
        .text()
        .await;
    assert_eq!(statuses("b", "resp_earlier").await, [200; 3]);
}

#[tokio::test]
async fn with_tenants_only_an_administrator_is_shown_workers_and_their_adapters() {
    let (cluster, _file) = with_tenants(Mode::Read, "--lora secret", "--admin-api-key admin").await;
    let entry = path_of(&cluster.decode[0]);
    for path in [
        "/workers",
        &entry,
        "/list_workers",
        "/get_loads",
        "/health_generate",
    ] {
        for (key, is_shown) in [("admin", true), ("a", false), ("", false)] {
            let reply = cluster
                .proxy
                .send(&format!("GET {path}"), &[("x-api-key", key)], "")
                .await;
            let text = reply.text().await;
            assert_eq!(text.contains("127.0.0.1"), is_shown, "{path} {key}: {text}");
            assert!(is_shown || !text.contains("secret"));
        }
    }
}

#[tokio::test]
async fn a_form_cannot_name_a_second_model() {
    let (cluster, _file) = with_tenants(Mode::Read, "--lora secret", "").await;
    let field =
        |model| format!("--x\r\ncontent-disposition: form-data; name=\"model\"\r\n\r\n{model}\r\n");
    let headers = [
        ("x-api-key", "limited"),
        ("content-type", "multipart/form-data; boundary=x"),
    ];
    for (models, status) in [
        (&["sim", "secret"][..], 400),
        (&["secret"], 403),
        (&["sim"], 200),
    ] {
        let form = models.iter().map(field).collect::<String>() + "--x--\r\n";
        let reply = cluster
            .proxy
            .send("POST /v1/audio/transcriptions", &headers, form)
            .await;
        assert_eq!(reply.status, status, "{models:?}");
    }
    assert_eq!(cluster.workers().flat_map(legs).count(), 1);
}

#[tokio::test]
async fn no_answer_shows_a_workers_address() {
    for (mode, worker) in [
        (Mode::Read, ""),
        (Mode::Write, ""),
        (Mode::Write, "--vllm-version 0.20.0"),
        (Mode::NixlPull, "--bidirectional"),
    ] {
        let cluster = cluster(mode, &[worker], &[worker], "").await;
        let list = json!({"prompt": ["a", "b"], "stream": true});
        let bodies = Api::ALL.into_iter().flat_map(|api| {
            [true, false].map(|stream| (api, request_body(api, "hello", 5, stream)))
        });
        for (api, body) in bodies.chain([(Api::Completions, list)]) {
            let reply = cluster.proxy.post(api.path(), &body).await;
            let (status, seen) = (
                reply.status,
                format!("{:?}", reply.headers) + &reply.text().await,
            );
            assert!(
                status == 200 && !seen.contains("127.0.0.1"),
                "{mode:?} {worker}: {seen}"
            );
        }
        if mode.is_moriio() {
            let id = last_leg(&cluster.prefill[0])
                .header("x-request-id")
                .unwrap()
                .to_owned();
            assert!(id.contains("___decode_addr_host:127.0.0.1"), "{id}");
        } else {
            cluster
                .proxy
                .process
                .logs("turn bidirectional_kv_xfer off")
                .await;
        }
    }
}

#[tokio::test]
async fn once_there_is_an_admin_key_loopback_needs_it_too() {
    let cluster = pair(Mode::Read, "--admin-api-key admin").await;
    let (proxy, sim) = (&cluster.proxy, &cluster.decode[0]);
    proxy
        .send(&format!("POST {}/drain", path_of(sim)), &[], "")
        .await
        .error(403)
        .await;
    let mut drain = crate::workers::drains::drain(proxy, sim, "--admin-api-key admin");
    assert!(drain.exit().await.success());
}

#[tokio::test]
async fn a_sidecar_passes_on_no_params_however_the_path_or_the_body_is_spelt() {
    let pod = Pod::new(Mode::NixlPull, "", "", "").await;
    let body = r#"{"prompt":"a","kv_transfer_params":{"remote_host":"elsewhere"}}"#;
    let as_json = [("content-type", "application/json")];
    let refused = pod
        .proxy
        .send("POST /v1/completions%0A", &as_json, body)
        .await;
    assert_eq!(refused.status, 400);
    let headers = [as_json[0], ("x-request-id", "recorded")];
    for body in [
        body.to_owned(),
        format!("\u{feff} {body}"),
        body.replace("kv_", r"k\u0076_"),
    ] {
        pod.proxy
            .send("POST /root/v1/completions", &headers, body)
            .await
            .text()
            .await;
    }
    let utf16: Vec<u8> = body.encode_utf16().flat_map(u16::to_le_bytes).collect();
    let refused = pod
        .proxy
        .send("POST /root/v1/completions", &headers, utf16)
        .await;
    assert_eq!(refused.status, 400);
    let legs = legs(&pod.decode[0]);
    assert!(!legs.is_empty() && legs.iter().all(|leg| !leg.text().contains("elsewhere")));
}

/// A namespace whose loopback interface also has these addresses. A connection to one of them comes
/// from it too.
fn host_with(addresses: &[&str]) -> Option<Netns> {
    privileged()?;
    let host = Netns::create();
    for address in addresses {
        host.run(&format!("ip address add {address}/32 dev lo"));
    }
    Some(host)
}

#[tokio::test]
async fn kernel_the_workers_key_is_lent_only_to_loopback_unless_a_flag_says_otherwise() {
    let Some(host) = host_with(&["10.9.0.1"]) else {
        return;
    };
    let _inside = host.enter();
    for (flag, from, key, status) in [
        ("", [127, 0, 0, 1], "", 200),
        ("", [10, 9, 0, 1], "", 401),
        ("", [10, 9, 0, 1], "Bearer theirs", 200),
        ("--allow-anonymous-clients", [10, 9, 0, 1], "", 200),
    ] {
        let cluster = pair(
            Mode::Read,
            &format!("--host 0.0.0.0 --api-key theirs {flag}"),
        )
        .await;
        let mut client = Client::connect((from, cluster.proxy.ports.clients.port()).into())
            .await
            .unwrap();
        let reply = client
            .send(COMPLETIONS, &[("authorization", key)], r#"{"prompt":"a"}"#)
            .await;
        assert_eq!(reply.unwrap().status, status, "{flag} {from:?} {key}");
    }
}

#[tokio::test]
async fn kernel_a_host_on_another_private_network_may_not_register_and_the_refusal_shows() {
    let Some(host) = host_with(&["10.9.0.1"]) else {
        return;
    };
    let _inside = host.enter();
    let ports = Ports::free();
    let flags = format!(
        "--vllm-discovery-address 0.0.0.0:{}",
        ports.discovery.port()
    );
    let proxy = Proxy::spawn(binary(), ports, &flags).started().await;
    // The proxy has listed this host's networks by now.
    host.run("ip address add 10.8.0.1/32 dev lo");
    let register_from = |address: [u8; 4], role| {
        let register = Some((address, ports.discovery.port()).into());
        Sim::start(SimConfig {
            register,
            ..worker(role, Mode::Read, "")
        })
        .unwrap()
    };
    let (own, _other) = (
        register_from([10, 9, 0, 1], Role::Decode),
        register_from([10, 8, 0, 1], Role::Prefill),
    );
    until_state(&proxy, &own, "healthy").await;
    proxy.process.logs("outside --discovery-allow").await;
    assert!(
        proxy
            .get("/readiness")
            .await
            .text()
            .await
            .contains("--discovery-allow")
    );
    let mut page = Client::connect(ports.metrics).await.unwrap();
    let status = page
        .send("GET /status.json", &[], "")
        .await
        .unwrap()
        .text()
        .await;
    assert!(status.contains("10.8.0.1 may not register"), "{status}");
    assert_eq!(workers(&proxy).await.len(), 1);
}

#[tokio::test]
async fn kernel_a_sidecar_without_a_pool_refuses_a_public_address_unless_told_not_to() {
    let Some(host) = host_with(&["203.0.113.1"]) else {
        return;
    };
    let _inside = host.enter();
    for (flags, status) in [("", 403), ("--enable-ssrf-protection=false", 200)] {
        let pod = Pod::new(Mode::NixlPull, "--host 203.0.113.1", "", flags).await;
        assert_eq!(pod.complete(false).await.status, status);
    }
}
