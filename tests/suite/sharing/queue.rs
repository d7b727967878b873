//! Requests that wait in the proxy for a slot with room.

use tokio::net::TcpStream;

use crate::{
    cluster::peers::{Fleet, prompt},
    sharing::tenants::TenantsFile,
    support::*,
};

/// Each tenant's key is its name.
pub const TENANTS: &str = "
    [tenants.a]\nkeys = ['a']\nweight = 3
    [tenants.b]\nkeys = ['b']
    [tenants.c]\nkeys = ['c']\npriority = 1\nmax_queued_requests = 2";
/// A slot then takes one request at a time, so the order of its legs is that of the queue.
pub const ONE_AT_A_TIME: &str = "--max-prefill-backlog-tokens 1";
const QUEUED: &str = "pdproxy_tenant_queued_requests";

/// Sends a request whose prompt begins with its tenant's name. Its client leaves when the result is dropped.
pub async fn send(proxy: &Proxy, tenant: &str, tokens: usize) -> TcpStream {
    let prompt = format!(
        "{tenant}{:16x}{}",
        fastrand::u64(..),
        " ".repeat(4 * tokens - 16)
    );
    let body = json!({"prompt": prompt, "max_tokens": 1}).to_string();
    send_body(proxy, tenant, &body).await
}

async fn send_body(proxy: &Proxy, tenant: &str, body: &str) -> TcpStream {
    let headers = format!(
        "x-api-key: {tenant}\r\nconnection: close\r\ncontent-length: {}",
        body.len()
    );
    raw(
        proxy.ports.clients,
        format!("{COMPLETIONS} HTTP/1.1\r\n{headers}\r\n\r\n{body}"),
    )
    .await
}

pub async fn enqueue(proxy: &Proxy, tenant: &str, count: usize, tokens: usize) -> Vec<TcpStream> {
    let (series, mut clients) = (format!("{QUEUED} tenant={tenant}"), Vec::new());
    for _ in 0..count {
        clients.push(send(proxy, tenant, tokens).await);
    }
    proxy.until_metric(&series, count as f64).await;
    clients
}

/// Keeps the worker's slot full until the result is dropped.
pub async fn block(proxy: &Proxy, sim: &Sim) -> TcpStream {
    sim.fail_once(Fault::StallBeforeHeaders);
    let client = send(proxy, "b", 10).await;
    until_legs(sim, 1).await;
    client
}

pub async fn assert_served(clients: impl IntoIterator<Item = Vec<TcpStream>>) {
    for client in clients.into_iter().flatten() {
        let answer = until_closed(client).await;
        assert!(answer.starts_with("HTTP/1.1 200"), "{answer}");
    }
}

/// The tenants of the worker's legs after the blocking one.
pub fn order(sim: &Sim) -> String {
    let tenant = |leg: &Leg| leg.json()["prompt"].as_str().unwrap()[..1].to_owned();
    legs(sim)[1..].iter().map(tenant).collect()
}

#[tokio::test]
async fn priority_goes_first_and_equals_share_by_weight_in_tokens() {
    let file = TenantsFile::new(TENANTS);
    let cluster = pair(Mode::NixlPull, &format!("{} {ONE_AT_A_TIME}", file.flag())).await;
    let (proxy, prefill) = (&cluster.proxy, &cluster.prefill[0]);
    let blocker = block(proxy, prefill).await;
    let clients = [
        enqueue(proxy, "b", 8, 100).await,
        enqueue(proxy, "a", 6, 200).await,
        enqueue(proxy, "c", 2, 5000).await,
    ];
    assert_eq!(legs(prefill).len(), 1);
    drop(blocker);
    assert_served(clients).await;
    // With three times the weight and twice the tokens, `a` gets three turns for two.
    let order = order(prefill);
    assert!(
        order.starts_with("cc") && order[2..12].matches('a').count() == 6,
        "{order}"
    );
    cluster.until_settled().await;
}

#[tokio::test]
async fn each_tenants_queue_is_bounded_and_a_client_that_leaves_frees_its_place() {
    let file = TenantsFile::new(TENANTS);
    let cluster = pair(
        Mode::NixlPull,
        &format!("{} {ONE_AT_A_TIME} --queue-size 1", file.flag()),
    )
    .await;
    let proxy = &cluster.proxy;
    let blocker = block(proxy, &cluster.prefill[0]).await;
    let (mut full, other) = (
        enqueue(proxy, "c", 2, 10).await,
        enqueue(proxy, "a", 1, 10).await,
    );
    for tenant in ["a", "c"] {
        let refusal = until_closed(send(proxy, tenant, 10).await).await;
        assert!(
            ["HTTP/1.1 429", "retry-after: 1", "queue is full"]
                .iter()
                .all(|part| refusal.contains(part)),
            "{refusal}"
        );
    }
    let list = r#"{"prompt":["a","b"]}"#;
    proxy
        .send(COMPLETIONS, &[("x-api-key", "a")], list)
        .await
        .error(429)
        .await;
    let models = proxy
        .send("GET /v1/models", &[("x-api-key", "a")], "")
        .await;
    assert_eq!(models.status, 200);

    full.pop();
    proxy.until_metric(&format!("{QUEUED} tenant=c"), 1.0).await;
    full.push(send(proxy, "c", 10).await);
    proxy.until_metric(&format!("{QUEUED} tenant=c"), 2.0).await;
    drop(blocker);
    assert_served([full, other]).await;
    cluster.until_settled().await;
}

#[tokio::test]
async fn a_list_goes_through_the_queue_prompt_by_prompt_however_small_that_is() {
    let cluster = pair(Mode::NixlPull, &format!("{ONE_AT_A_TIME} --queue-size 1")).await;
    let blocker = block(&cluster.proxy, &cluster.prefill[0]).await;
    let body = json!({"prompt": ["first one", "second one", "third one"]});
    let (reply, ()) = tokio::join!(cluster.proxy.post("/v1/completions", &body), async {
        cluster.proxy.until_metric(QUEUED, 3.0).await;
        drop(blocker);
    });
    assert_eq!(reply.json().await["choices"].as_array().unwrap().len(), 3);
    assert_eq!(order(&cluster.prefill[0]), "fst");
    cluster.until_settled().await;
}

#[tokio::test]
async fn room_goes_to_a_later_request_whose_prefix_is_there() {
    let cluster = routed(Mode::NixlPull, &[CACHE, CACHE], &[""], ONE_AT_A_TIME).await;
    let (proxy, mut topics) = (&cluster.proxy, [None; 2]);
    let body = |topic: usize, end: &str| {
        request_body(
            Api::Completions,
            &(prompt(topic) + &end.repeat(50)),
            5,
            false,
        )
    };
    for topic in 0.. {
        let (slot, _) = prefill_of(&cluster, Api::Completions, &body(topic, "")).await;
        let is_there = |sim: &Sim| slot.starts_with(&sim.config.address().to_string());
        topics[cluster.prefill.iter().position(is_there).unwrap()] = Some(topic);
        if !topics.contains(&None) {
            break;
        }
    }
    let topics = topics.map(Option::unwrap);
    let mut blockers = Vec::new();
    for (sim, topic) in cluster.prefill.iter().zip(topics) {
        let (before, body) = (legs(sim).len(), body(topic, "block ").to_string());
        sim.fail_once(Fault::StallBeforeHeaders);
        blockers.push(send_body(proxy, "a", &body).await);
        until_legs(sim, before + 1).await;
    }
    let before = legs(&cluster.prefill[1]).len();
    let mut clients = Vec::new();
    for topic in topics {
        clients.push(send_body(proxy, "a", &body(topic, "more ").to_string()).await);
        proxy.until_metric(QUEUED, clients.len() as f64).await;
    }
    blockers.pop();
    until_legs(&cluster.prefill[1], before + 1).await;
    assert_eq!(
        legs(&cluster.prefill[1])[before].json()["prompt"],
        body(topics[1], "more ")["prompt"]
    );
}

#[tokio::test]
async fn a_wait_has_a_limit_and_ends_when_the_last_slot_goes() {
    for (flags, drains, expected) in [
        ("--queue-timeout-secs 0.2", false, "--queue-timeout-secs"),
        ("", true, "no healthy prefill"),
    ] {
        let cluster = pair(Mode::NixlPull, &format!("{ONE_AT_A_TIME} {flags}")).await;
        let _blocker = block(&cluster.proxy, &cluster.prefill[0]).await;
        let client = send(&cluster.proxy, "a", 10).await;
        if drains {
            cluster.proxy.until_metric(QUEUED, 1.0).await;
            drain_by_api(&cluster.proxy, &cluster.prefill[0]).await;
        }
        let answer = until_closed(client).await;
        assert!(answer.contains(expected), "{answer}");
    }
}

#[tokio::test]
async fn a_full_slot_gets_nothing_while_another_has_room() {
    let cluster = cluster(Mode::NixlPull, &["", ""], &[""], ONE_AT_A_TIME).await;
    cluster
        .prefill
        .iter()
        .for_each(|sim| sim.fail_once(Fault::StallBeforeHeaders));
    let _blocker = send(&cluster.proxy, "b", 10).await;
    eventually("one slot is full", async || {
        leg_count(&cluster.prefill) == 1
    })
    .await;
    let (full, free): (Vec<_>, Vec<_>) =
        cluster.prefill.iter().partition(|sim| legs(sim).len() == 1);
    free[0].heal();
    for _ in 0..4 {
        cluster.assert_serves(Api::Chat, true).await;
    }
    assert_eq!([full[0], free[0]].map(|sim| legs(sim).len()), [1, 4]);
}

#[tokio::test]
async fn one_models_queue_does_not_hold_up_anothers() {
    let models = &["", "--model other"];
    let cluster = cluster(Mode::NixlPull, models, models, ONE_AT_A_TIME).await;
    for sim in cluster.workers() {
        until_entry(&cluster.proxy, sim, "model_id", &*sim.config.model).await;
    }
    cluster.prefill[0].fail_once(Fault::StallBeforeHeaders);
    let _blocker = begin(&cluster.proxy, 1, true).await;
    until_legs(&cluster.prefill[0], 1).await;
    let _queued = begin(&cluster.proxy, 1, true).await;
    cluster.proxy.until_metric(QUEUED, 1.0).await;
    let body = json!({"prompt": "hello", "model": "other"});
    assert_eq!(
        cluster.proxy.post("/v1/completions", &body).await.status,
        200
    );
    assert_eq!(cluster.proxy.metric(QUEUED).await, 1.0);
}

#[tokio::test]
async fn a_daemon_counts_the_backlog_of_others_and_leaves_room_to_their_higher_priority() {
    let file = TenantsFile::new(TENANTS);
    let fleet = Fleet::new(&format!("{} {ONE_AT_A_TIME}", file.flag()));
    let (a, b) = fleet.two_daemons().await;
    for sim in &fleet.prefill {
        sim.fail_once(Fault::StallBeforeHeaders);
    }
    let mut blockers = Vec::new();
    for _ in &fleet.prefill {
        blockers.push(send(&b, "b", 10).await);
        eventually("it is placed", async || {
            leg_count(&fleet.prefill) == blockers.len()
        })
        .await;
    }
    eventually("the other daemon sees every slot full", async || {
        let backlogs = a.metrics().await.values("pdproxy_slot_backlog_tokens");
        backlogs.iter().all(|&tokens| tokens > 0.0)
    })
    .await;
    let clients = [
        enqueue(&b, "b", 20, 100).await,
        enqueue(&a, "c", 2, 100).await,
    ];
    assert_eq!(leg_count(&fleet.prefill), 4);

    // Hints come in order, so a later one shows that the daemon knows of the other's queue.
    let heard = b.metric("pdproxy_hints_received_total").await;
    eventually("hints are repeated", async || {
        b.metric("pdproxy_hints_received_total").await > heard + 5.0
    })
    .await;
    blockers.pop();
    assert_served(clients).await;
    // `b` learns of all room first, so by itself it would take every turn. It leaves room only briefly,
    // so a busy machine may let a few of its requests through.
    let order: String = fleet.prefill.iter().map(order).collect();
    assert_eq!(order[..12].matches('c').count(), 2, "{order}");
}
