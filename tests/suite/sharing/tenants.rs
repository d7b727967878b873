//! Tenants: their keys, their file, what workers are told about them, and their limits.

use std::{fs, os::unix::fs::symlink};

use crate::{cluster::peers::Fleet, support::*};

/// The second key of `chat` is `abc`.
const TWO: &str = r#"
[tenants.chat]
keys = ["chat-key", "sha256:ba7816bf8f01cfea414140de5dae2223b00361a396177a9cb410ff61f20015ad"]
priority = 10

[tenants.batch]
keys = ["batch-key"]
"#;

/// A tenants file, mounted as Kubernetes mounts a Secret.
pub struct TenantsFile(tempfile::TempDir);

impl TenantsFile {
    pub fn new(text: &str) -> Self {
        let file = Self(tempfile::tempdir().unwrap());
        file.replace(text);
        symlink("..data/tenants", file.0.path().join("tenants")).unwrap();
        file
    }

    pub fn replace(&self, text: &str) {
        let (home, version) = (self.0.path(), format!("..{}", fastrand::u64(..)));
        fs::create_dir(home.join(&version)).unwrap();
        fs::write(home.join(&version).join("tenants"), text).unwrap();
        symlink(version, home.join("..next")).unwrap();
        fs::rename(home.join("..next"), home.join("..data")).unwrap();
    }

    pub fn flag(&self) -> String {
        format!("--tenants-file {}/tenants", self.0.path().display())
    }
}

pub async fn ask_as(proxy: &Proxy, key: &str, api: Api, body: &Value) -> Reply {
    let (line, bearer) = (format!("POST {}", api.path()), format!("Bearer {key}"));
    proxy
        .send(&line, &[("authorization", &bearer)], body.to_string())
        .await
}

async fn complete_as(proxy: &Proxy, key: &str, tokens: u64) -> Reply {
    let body = request_body(Api::Completions, "hello", tokens, true);
    ask_as(proxy, key, Api::Completions, &body).await
}

async fn status_as(proxy: &Proxy, key: &str) -> u16 {
    let reply = complete_as(proxy, key, 1).await;
    let status = reply.status;
    reply.text().await;
    status
}

#[tokio::test]
async fn a_key_names_its_tenant_and_reaches_no_worker_and_no_log() {
    let file = TenantsFile::new(TWO);
    let flags = format!(
        "{} --client-api-key old-key --access-log --log-level debug",
        file.flag()
    );
    let cluster = pair(Mode::Read, &flags).await;
    let proxy = &cluster.proxy;
    let hash = "sha256:ba7816bf8f01cfea414140de5dae2223b00361a396177a9cb410ff61f20015ad";
    for wrong in ["", "chat-ke", "chat", hash] {
        complete_as(proxy, wrong, 1).await.error(401).await;
    }
    for key in ["chat-key", "abc", "batch-key", "old-key"] {
        assert_eq!(status_as(proxy, key).await, 200, "{key}");
    }
    let both = [
        ("x-api-key", "chat-key"),
        ("authorization", "Bearer batch-key"),
    ];
    proxy
        .send(COMPLETIONS, &both, r#"{"prompt":"a"}"#)
        .await
        .generated()
        .await;
    for (tenant, count) in [("chat", 2.0), ("batch", 2.0), ("default", 1.0)] {
        let series = format!("pdproxy_tenant_requests_total tenant={tenant} outcome=ok");
        proxy.until_metric(&series, count).await;
    }
    proxy.process.logs("tenant=\"default\"").await;
    let legs: Vec<_> = cluster.workers().flat_map(legs).collect();
    for seen in [format!("{legs:?}"), proxy.process.log()] {
        assert!(
            ["chat-key", "batch-key", "old-key", "Bearer"]
                .iter()
                .all(|key| !seen.contains(key))
        );
    }
}

#[tokio::test]
async fn a_changed_file_is_read_again_and_a_bad_one_leaves_the_old_in_force() {
    let file = TenantsFile::new(TWO);
    let cluster = cluster(Mode::Read, &[""], &["--step-ms 5"], &file.flag()).await;
    let (proxy, failed) = (&cluster.proxy, "pdproxy_reload_failed files=tenants");
    let stream = complete_as(proxy, "chat-key", 1_000_000).await;

    file.replace("[tenants.chat]\n\nkeys = \"new-key\"\n");
    proxy
        .process
        .logs("tenants: line 3: invalid type, expected a list")
        .await;
    assert_eq!(
        (
            proxy.metric(failed).await,
            status_as(proxy, "batch-key").await
        ),
        (1.0, 200)
    );
    assert!(!proxy.process.log().contains("new-key"));

    file.replace("[tenants.chat]\nkeys = [\"new-key\"]\nmax_concurrent_requests = 1\n");
    proxy.until_metric(failed, 0.0).await;
    for (key, status) in [("chat-key", 401), ("batch-key", 401), ("new-key", 429)] {
        assert_eq!(status_as(proxy, key).await, status, "{key}");
    }
    drop(stream);
    proxy
        .until_metric("pdproxy_tenant_open_requests", 0.0)
        .await;
    assert_eq!(status_as(proxy, "new-key").await, 200);
    assert_eq!(
        proxy
            .metrics()
            .await
            .find("pdproxy_tenant_open_requests tenant=batch"),
        None
    );

    proxy.process.signal(Signal::HUP);
    proxy
        .process
        .logs("SIGHUP: the tenants were read again")
        .await;
}

#[tokio::test]
async fn a_bad_file_stops_the_start() {
    let file = TenantsFile::new("[tenants.chat]\nwieght = 3\n");
    let mut proxy = Proxy::spawn(binary(), Ports::free(), &file.flag());
    assert!(!proxy.process.exit().await.success());
    assert!(
        proxy
            .process
            .log()
            .contains("line 2: unknown field, expected one of")
    );
}

#[tokio::test]
async fn workers_get_the_tenants_priority_reversed_whatever_the_client_says() {
    let file = TenantsFile::new(TWO);
    let cluster = pair(Mode::Write, &file.flag()).await;
    for api in Api::ALL {
        for (key, header, member) in [
            ("chat-key", "-10", json!(-10)),
            ("batch-key", "0", Value::Null),
        ] {
            let body = request_body(api, "hello", 2, true).to_string();
            let body = body.replacen('{', r#"{"priority":-99,"\u0070riority":-99,"#, 1);
            let headers = [
                ("x-api-key", key),
                ("x-vllm-priority", "-99"),
                ("x-vllm-priority", "-99"),
            ];
            let line = format!("POST {}", api.path());
            cluster
                .proxy
                .send(&line, &headers, body)
                .await
                .generated()
                .await;
            for leg in cluster.workers().map(last_leg) {
                let headers: Vec<_> = leg.headers.get_all("x-vllm-priority").iter().collect();
                assert_eq!(
                    (&headers[..], &leg.json()["priority"]),
                    (&[&header.parse().unwrap()][..], &member)
                );
                assert!(!leg.text().contains(":-99"), "{}", leg.text());
            }
        }
    }
    let list = json!({"prompt": ["a", "b"], "priority": -99});
    ask_as(&cluster.proxy, "chat-key", Api::Completions, &list)
        .await
        .generated()
        .await;
    let embedding = r#"{"input":"a","priority":-99}"#;
    cluster
        .proxy
        .send(
            "POST /v1/embeddings",
            &[("x-api-key", "chat-key")],
            embedding,
        )
        .await
        .text()
        .await;
    for leg in legs(&cluster.decode[0]).iter().rev().take(3) {
        assert_eq!(leg.json()["priority"], -10, "{}", leg.text());
    }
}

#[tokio::test]
async fn no_tenant_can_reach_anothers_cache() {
    let file = TenantsFile::new(TWO);
    let cluster = routed(Mode::NixlPull, &[CACHE], &[""], &file.flag()).await;
    let ask = async |key, salt: Value| {
        let body = json!({"prompt": "a secret ".repeat(500), "cache_salt": salt});
        let reply = ask_as(&cluster.proxy, key, Api::Completions, &body).await;
        let (_, reason) = placed(&reply, "prefill");
        reply.generated().await;
        let [salt, on_decode] = [&cluster.prefill[0], &cluster.decode[0]]
            .map(|sim| last_leg(sim).json()["cache_salt"].take());
        assert!(salt.is_string() && salt == on_decode);
        (salt, reason)
    };
    let (chats, _) = ask("chat-key", Value::Null).await;
    assert_eq!(
        ask("abc", Value::Null).await,
        (chats.clone(), "cached_prefix".into())
    );
    for (key, salt) in [
        ("batch-key", Value::Null),
        ("batch-key", chats.clone()),
        ("chat-key", json!("user 7")),
    ] {
        let (salt, reason) = ask(key, salt).await;
        assert!(salt != chats && reason == "new_prefix", "{key} {reason}");
    }
}

#[tokio::test]
async fn only_a_trusted_gateway_may_name_the_tenant() {
    let file = TenantsFile::new(TWO);
    for (gateways, is_trusted) in [("127.0.0.1", true), ("10.0.0.0/8", false)] {
        let flags = format!(
            "{} --tenant-header x-team --trusted-gateways {gateways}",
            file.flag()
        );
        let cluster = pair(Mode::Read, &flags).await;
        let ask = async |headers: &[_]| {
            let reply = cluster
                .proxy
                .send(COMPLETIONS, headers, r#"{"prompt":"a"}"#)
                .await;
            match reply.status {
                200 => last_leg(&cluster.decode[0])
                    .header("x-vllm-priority")
                    .unwrap()
                    .to_owned(),
                status => status.to_string(),
            }
        };
        let (chat, key) = (("x-team", "chat"), ("x-api-key", "batch-key"));
        for (headers, if_trusted, otherwise) in [
            (&[chat][..], "-10", "401"),
            (&[chat, key], "-10", "0"),
            (&[key], "0", "0"),
            (&[], "401", "401"),
            (&[("x-team", "nobody")], "403", "401"),
            (&[chat, ("x-team", "batch")], "403", "401"),
        ] {
            assert_eq!(
                ask(headers).await,
                if is_trusted { if_trusted } else { otherwise },
                "{headers:?}"
            );
        }
    }
}

#[tokio::test]
async fn a_tenant_sees_and_uses_only_its_models() {
    let file = TenantsFile::new("[tenants.a]\nkeys = ['a']\nmodels = ['tuned']\n");
    let cluster = cluster(
        Mode::Read,
        &["--lora tuned"],
        &["--lora tuned"],
        &file.flag(),
    )
    .await;
    for (model, status) in [
        (json!("tuned"), 200),
        (json!("sim"), 403),
        (Value::Null, 403),
    ] {
        let body = json!({"prompt": "a", "model": model});
        assert_eq!(
            ask_as(&cluster.proxy, "a", Api::Completions, &body)
                .await
                .status,
            status
        );
    }
    assert_eq!(leg_count(&cluster.prefill), 1);
    let list = cluster
        .proxy
        .send("GET /v1/models", &[("x-api-key", "a")], "")
        .await
        .json()
        .await;
    let names: Vec<_> = list["data"]
        .as_array()
        .unwrap()
        .iter()
        .map(|model| &model["id"])
        .collect();
    assert_eq!(names, ["tuned"]);
}

#[tokio::test]
async fn limits_count_what_a_tenant_uses_through_any_daemon() {
    let file = TenantsFile::new(
        "[tenants.few]\nkeys = ['few']\nmax_concurrent_requests = 2\n\
         [tenants.slow]\nkeys = ['slow']\nmax_tokens_per_minute = 60\n",
    );
    let fleet = Fleet::new(&file.flag());
    let (a, b) = fleet.two_daemons().await;
    let until_status = async |key, status| {
        eventually(&format!("{key} gets {status}"), async || {
            status_as(&b, key).await == status
        })
        .await;
    };
    let mut streams = vec![];
    for _ in 0..2 {
        streams.push(complete_as(&a, "few", 1_000_000).await);
    }
    let refusal = complete_as(&a, "few", 1).await.error(429).await;
    assert!(refusal.contains("max_concurrent_requests"), "{refusal}");
    until_status("few", 429).await;
    streams.pop();
    until_status("few", 200).await;

    // The prompt is small, so only the true count of its output can empty the bucket.
    complete_as(&a, "slow", 200).await.generated().await;
    a.until_metric("pdproxy_tenant_open_requests tenant=slow", 0.0)
        .await;
    // This tenant's next hint shows that the earlier ones have arrived.
    eventually("the second stream is open", async || {
        streams.truncate(1);
        streams.push(complete_as(&a, "few", 1_000_000).await);
        streams[1].status == 200
    })
    .await;
    until_status("few", 429).await;
    for daemon in [&a, &b] {
        let refusal = complete_as(daemon, "slow", 1).await;
        let wait: u32 = refusal.header("retry-after").unwrap().parse().unwrap();
        assert!((80..150).contains(&wait), "{wait}");
        assert!(refusal.error(429).await.contains("max_tokens_per_minute"));
    }
    drop(a);
    until_status("few", 200).await;
}
