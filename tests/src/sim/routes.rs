//! The simulated worker's HTTP routes.

use std::{io, rc::Rc, time::Duration};

use http_body_util::BodyExt;
use hyper::{Request, StatusCode, body::Incoming, http::request::Parts};
use serde_json::{Value, json};

use super::{
    Fault, Leg,
    engine::Engine,
    generate,
    peer::Peer,
    reply::{self, Reply},
    request::{self, Api, BYTES_PER_TOKEN},
};

pub(super) async fn serve(engine: Rc<Engine>, request: Request<Incoming>) -> io::Result<Reply> {
    let (head, body) = request.into_parts();
    let bytes = body.collect().await.map_err(io::Error::other)?.to_bytes();
    let (config, path) = (&engine.config, head.uri.path());
    if config.record && head.headers.contains_key("x-request-id") {
        let leg = Leg {
            target: head.uri.to_string(),
            headers: head.headers.clone(),
            body: bytes.clone(),
        };
        engine.shared.observed.legs.lock().unwrap().push(leg);
    }
    if let Some(key) = config.api_key.as_ref().filter(|_| path != "/query")
        && head
            .headers
            .get("authorization")
            .is_none_or(|given| *given != format!("Bearer {key}"))
    {
        return Ok(reply::error(StatusCode::UNAUTHORIZED, "Unauthorized"));
    }
    if head.method == "GET" {
        return Ok(get(&engine, path).await);
    }
    let body = match serde_json::from_slice(&bytes) {
        _ if bytes.is_empty() || path.starts_with("/v1/audio/") => Value::Null,
        Ok(body)
            if head
                .headers
                .get("content-type")
                .is_some_and(|kind| kind == "application/json") =>
        {
            body
        }
        _ => {
            return Ok(reply::error(
                StatusCode::BAD_REQUEST,
                "the body is not JSON",
            ));
        }
    };
    drop(bytes);
    match Api::ALL.into_iter().find(|api| api.path() == path) {
        Some(api) => generate::serve(engine, api, &head.headers, body).await,
        None => Ok(post(&engine, &head, &body)),
    }
}

async fn get(engine: &Engine, path: &str) -> Reply {
    let config = &engine.config;
    match path {
        "/health" => {
            engine.shared.observed.health_checks.add(1);
            if engine.has(Fault::SlowHealth) {
                tokio::time::sleep(Duration::from_secs(5)).await;
            }
            let status = if engine.has(Fault::Unhealthy) {
                StatusCode::SERVICE_UNAVAILABLE
            } else {
                StatusCode::OK
            };
            reply::text(status, String::new())
        }
        "/version" => reply::json(&json!({"version": config.vllm_version})),
        "/v1/models" => reply::json(&json!({"object": "list", "data": [{
            "id": config.model, "object": "model", "created": 1, "owned_by": "vllm", "root": config.model,
            "max_model_len": config.max_model_len,
        }]})),
        "/query" => reply::json(&bootstrap(engine)),
        "/metrics" => reply::text(StatusCode::OK, metrics(engine)),
        _ => stored_response(engine, path),
    }
}

/// Mooncake's list of a prefill worker's engines.
fn bootstrap(engine: &Engine) -> Value {
    let rank = |rank: u16| {
        let workers = Peer::of(&engine.config).notify_addresses(rank).enumerate();
        let addresses: Value = workers
            .map(|(tp, address)| (tp.to_string(), json!({"0": address})))
            .collect();
        (
            rank.to_string(),
            json!({"engine_id": engine.id_of(rank), "worker_addr": addresses}),
        )
    };
    engine.config.ranks().map(rank).collect()
}

fn stored_response(engine: &Engine, path: &str) -> Reply {
    let id = path
        .strip_prefix("/v1/responses/")
        .map(|id| percent_encoding::percent_decode_str(id).decode_utf8_lossy());
    match id.filter(|id| engine.stored_responses.contains(id)) {
        Some(id) => reply::json(&json!({"id": id, "object": "response"})),
        None => reply::error(StatusCode::NOT_FOUND, "Not Found"),
    }
}

/// Routes with no transfer. Those that the simulator does not model answer with their own name.
fn post(engine: &Engine, head: &Parts, body: &Value) -> Reply {
    if let Some(what) = request::smuggled(body, false, false) {
        engine.violation(format!("it was sent {what}"));
    }
    match (head.uri.path(), engine.shared.faults.lock().unwrap().draw()) {
        (_, Some(Fault::BadRequest)) => reply::error(StatusCode::BAD_REQUEST, "a simulated fault"),
        (_, Some(_)) => reply::error(StatusCode::INTERNAL_SERVER_ERROR, "a simulated fault"),
        ("/tokenize", None) => {
            let text = body["prompt"].as_str().unwrap_or_default().as_bytes();
            let pack = |bytes: &[u8]| {
                bytes
                    .iter()
                    .rev()
                    .fold(0, |id, &byte| id << 8 | u32::from(byte))
            };
            let tokens: Vec<_> = text.chunks(BYTES_PER_TOKEN).map(pack).collect();
            reply::json(
                &json!({"count": tokens.len(), "max_model_len": engine.config.max_model_len, "tokens": tokens}),
            )
        }
        ("/detokenize", None) => {
            let ids = body["tokens"]
                .as_array()
                .into_iter()
                .flatten()
                .filter_map(Value::as_u64);
            let bytes: Vec<u8> = ids
                .flat_map(u64::to_le_bytes)
                .filter(|&byte| byte != 0)
                .collect();
            reply::json(&json!({"prompt": String::from_utf8_lossy(&bytes)}))
        }
        (path, None) => match path.strip_suffix("/cancel") {
            Some(path) => stored_response(engine, path),
            None => reply::json(&json!({"route": path})),
        },
    }
}

fn metrics(engine: &Engine) -> String {
    let (observed, config) = (&engine.shared.observed, &engine.config);
    let capacity = f64::from(config.blocks) * f64::from(config.dp);
    let series = [
        (
            "vllm:kv_cache_usage_perc",
            observed.blocks_used.get() as f64 / capacity,
        ),
        ("vllm:num_requests_running", observed.running.get() as f64),
        (
            "vllm:generation_tokens_total",
            observed.tokens_generated.get() as f64,
        ),
        ("sim_kv_blocks_used", observed.blocks_used.get() as f64),
        (
            "sim_expired_holds_total",
            observed.expired_holds.get() as f64,
        ),
        ("sim_transfers_total", observed.transfers.get() as f64),
        (
            "sim_violations_total",
            observed.violation_count.get() as f64,
        ),
    ];
    series
        .map(|(name, value)| format!("{name} {value}\n"))
        .concat()
}
