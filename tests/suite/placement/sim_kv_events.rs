//! Checks that the simulator publishes KV events as vLLM does, because other tests rely on that.

use pdproxy_testkit::sim::zmtp::message;
use tokio::time::timeout;

use crate::support::*;

/// The simulated tokenizer makes one block of this many letters.
const BLOCK_BYTES: usize = 64;

fn start(flags: &str) -> Sim {
    let flags = format!("--kv-events --cache-tokens 64 {flags}");
    Sim::start(worker(Role::Regular, Mode::NixlPull, &flags)).unwrap()
}

/// A completion whose prompt has one block for each of the letters.
fn completion(letters: &str) -> Value {
    let block = |letter: char| letter.to_string().repeat(BLOCK_BYTES);
    json!({"model": "sim", "prompt": letters.chars().map(block).collect::<String>(), "max_tokens": 2})
}

async fn ask(sim: &Sim, line: &str, body: Value) -> Reply {
    let mut client = Client::connect(sim.config.address()).await.unwrap();
    let headers = [("x-session-id", "from-header")];
    client.send(line, &headers, body.to_string()).await.unwrap()
}

async fn complete(sim: &Sim, body: Value) {
    assert_eq!(ask(sim, COMPLETIONS, body).await.status, 200);
}

async fn subscribe(sim: &Sim) -> Zmtp {
    let address = (sim.config.host, sim.config.kv_events_port).into();
    let socket = Zmtp::subscriber(address).await.unwrap();
    eventually("the worker has a subscriber", async || {
        sim.observed().kv_subscribers.get() == 1
    })
    .await;
    socket
}

/// The next message's number and events. The end of a replay has no events.
async fn receive(socket: &mut Zmtp) -> (u64, Value) {
    let frames = timeout(PATIENCE, socket.receive_message()).await;
    let [.., number, payload] = &frames.unwrap().unwrap()[..] else {
        panic!("too few frames");
    };
    let mut batch: Value = rmp_serde::from_slice(payload).unwrap_or(json!([0, [], 0]));
    (
        u64::from_be_bytes(number[..].try_into().unwrap()),
        batch[1].take(),
    )
}

fn types(events: &Value) -> Vec<&str> {
    let events = events.as_array().unwrap().iter();
    events
        .map(|event| event["type"].as_str().unwrap())
        .collect()
}

#[tokio::test]
async fn events_follow_the_cache() {
    let sim = start("--kv-chunk-tokens 32");
    let mut socket = subscribe(&sim).await;
    complete(&sim, completion("abc")).await;
    let ((0, first), (1, second)) = (receive(&mut socket).await, receive(&mut socket).await) else {
        panic!("numbers start at 0");
    };
    assert_eq!(first[0]["parent_block_hash"], Value::Null);
    assert_eq!(first[0]["session_id"], "from-header");
    assert_eq!(second[0]["parent_block_hash"], first[0]["block_hashes"][1]);
    assert_eq!(second[0]["token_ids"], json!(vec![0x6363_6363; 16]));

    // A repeated prompt sends nothing. The next one evicts the end of the first.
    complete(&sim, completion("abc")).await;
    let mut body = completion("axy");
    body["session_id"] = "from-body".into();
    body["vllm_xargs"] = json!({"kv_cache_report_mode": "full"});
    complete(&sim, body).await;
    let (_, third) = receive(&mut socket).await;
    assert_eq!(
        types(&third),
        ["BlockStored", "BlockRemoved", "BlockStored"]
    );
    assert_eq!(
        third[0]["block_hashes"],
        json!([first[0]["block_hashes"][0]])
    );
    assert_eq!(third[1]["block_hashes"], second[0]["block_hashes"]);
    assert_eq!(third[2]["session_id"], "from-body");

    ask(&sim, "POST /reset_prefix_cache", json!({})).await;
    complete(&sim, completion("a")).await;
    let (_, fourth) = receive(&mut socket).await;
    assert_eq!(types(&fourth), ["AllBlocksCleared", "BlockStored"]);
}

#[tokio::test]
async fn replay_has_the_last_messages_that_subscribers_missed() {
    let sim = start("--kv-replay-steps 2");
    let mut socket = subscribe(&sim).await;
    sim.fail(Fault::DropEvents).await;
    complete(&sim, completion("a")).await;
    complete(&sim, completion("b")).await;
    eventually("both are dropped", async || {
        sim.observed().kv_messages.get() == 2
    })
    .await;
    sim.heal();
    complete(&sim, completion("c")).await;
    assert_eq!(receive(&mut socket).await.0, 2);

    let sources = ask(&sim, "GET /kv_event_sources", json!({}))
        .await
        .json()
        .await;
    let port = sim.config.kv_replay_port;
    assert_eq!(sources["0"]["replay_endpoint"], format!("tcp://*:{port}"));
    let mut replay = Zmtp::dealer((sim.config.host, port).into()).await.unwrap();
    replay.send_raw(&message(&[b"", &[0; 8]])).await.unwrap();
    for number in [1, 2, u64::MAX] {
        assert_eq!(receive(&mut replay).await.0, number);
    }
}

#[tokio::test]
async fn old_releases_name_neither_sources_nor_sessions() {
    let sim = start("--vllm-version 0.29.0");
    assert_eq!(
        ask(&sim, "GET /kv_event_sources", json!({})).await.status,
        404
    );
    let mut socket = subscribe(&sim).await;
    complete(&sim, completion("a")).await;
    let (_, events) = receive(&mut socket).await;
    assert_eq!(types(&events), ["BlockStored"]);
    assert_eq!(events[0].get("session_id"), None);
}

#[tokio::test]
async fn decode_fetches_and_reports_only_what_it_lacks() {
    let decode = ["--kv-events --cache-tokens 64"];
    let cluster = cluster(Mode::NixlPull, &[""], &decode, "").await;
    let observed = cluster.decode[0].observed();
    for (letters, fetched, messages) in [("ab", 32, 1), ("abc", 48, 2)] {
        let reply = cluster
            .proxy
            .post("/v1/completions", &completion(letters))
            .await;
        assert_eq!(
            (reply.status, observed.tokens_fetched.get()),
            (200, fetched)
        );
        eventually("decode has published", async || {
            observed.kv_messages.get() == messages
        })
        .await;
    }
}
