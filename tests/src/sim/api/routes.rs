//! The simulated worker's HTTP routes.

use std::{io, rc::Rc, time::Duration};

use http_body_util::BodyExt;
use hyper::{Request, StatusCode, body::Incoming, http::request::Parts};
use serde_json::{Value, json};

use super::sglang;
use crate::sim::{
    Fault, Leg,
    engine::Engine,
    generate, metrics, model,
    peer::Peer,
    probe,
    reply::{self, Reply},
    request::{self, Api},
    tokenizer,
};

pub(crate) async fn serve(engine: Rc<Engine>, request: Request<Incoming>) -> io::Result<Reply> {
    let (mut head, body) = request.into_parts();
    if !engine.config.root_path.is_empty() && head.uri != "/query" {
        let target = head.uri.to_string();
        match target
            .strip_prefix(&engine.config.root_path)
            .map(str::parse)
        {
            Some(Ok(route)) => head.uri = route,
            _ => return Ok(reply::error(StatusCode::NOT_FOUND, "Not Found")),
        }
    }
    if head.method == "POST" && engine.has(Fault::SlowToRead) {
        tokio::time::sleep(Duration::from_secs(14)).await;
    }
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
    if path.starts_with("/trainer/") {
        return Ok(trainer_route(&head));
    }
    if config.is_sglang()
        && let Some(reply) = sglang::route(
            &engine,
            path,
            &serde_json::from_slice(&bytes).unwrap_or_default(),
        )
        .await
    {
        return Ok(reply);
    }
    if head.method == "GET" {
        let prober = head.uri.query().filter(|_| path == "/health");
        engine
            .shared
            .observed
            .probers
            .lock()
            .unwrap()
            .extend(prober.map(str::to_owned));
        return Ok(get(&engine, path).await);
    }
    let mut body = match serde_json::from_slice(&bytes) {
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
    if probe::is_probe(&head.headers) {
        return Ok(probe::serve(&engine, path, &body).await);
    }
    if !request::takes_prompt_ids(config, &body)
        && let Some(Value::Object(params)) = body.get_mut("kv_transfer_params")
    {
        let had_only_ids = params.remove("prompt_token_ids").is_some() && params.is_empty();
        if had_only_ids {
            body["kv_transfer_params"].take();
        }
    }
    match Api::of(config.mode)
        .into_iter()
        .find(|api| api.path() == path)
    {
        Some(api) => generate::serve(engine, api, &head.headers, body).await,
        None => Ok(post(&engine, &head, &body)),
    }
}

/// The routes that a trainer adds to vLLM. They take any method and any body.
fn trainer_route(head: &Parts) -> Reply {
    match head.uri.path().strip_prefix("/trainer/stream/") {
        Some(kind) => {
            let content_type = match kind {
                "events" => "text/event-stream",
                _ => "application/x-ndjson",
            };
            reply::written(content_type, async |out| {
                out.write("first\n").await;
                std::future::pending().await
            })
        }
        None => reply::text(StatusCode::OK, head.method.to_string()),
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
        "/health_generate" if !config.is_before_0_35() => {
            let faults = [Fault::Unhealthy, Fault::Hung, Fault::Asleep];
            match faults.into_iter().any(|fault| engine.has(fault)) {
                true => reply::error(StatusCode::SERVICE_UNAVAILABLE, "not ready"),
                false => reply::text(StatusCode::OK, String::new()),
            }
        }
        "/is_sleeping" if config.can_sleep => {
            let is_sleeping = engine.has(Fault::Asleep) || engine.has(Fault::BrieflyPaused);
            reply::json(&json!({"is_sleeping": is_sleeping}))
        }
        "/server_info" if config.can_sleep => {
            let extra = json!({"defer_timeout": config.defer_timeout.as_secs_f64()});
            reply::json(
                &json!({"vllm_config": {"kv_transfer_config": {"kv_connector_extra_config": extra}}}),
            )
        }
        "/version" if config.rust_frontend => {
            reply::json(&json!({"version": config.vllm_version, "rust_frontend_version": "0.1.0"}))
        }
        "/version" => reply::json(&json!({"version": config.vllm_version})),
        "/v1/models" if engine.has(Fault::Unlisted) => {
            reply::error(StatusCode::UNAUTHORIZED, "Unauthorized")
        }
        "/v1/models" => {
            engine.shared.observed.model_listings.add(1);
            reply::json(&models(engine))
        }
        "/kv_event_sources" if config.kv_events && !config.is_before(31) => {
            let sources = engine.publishers.iter();
            let sources =
                sources.map(|(rank, publisher)| (rank.to_string(), publisher.source.clone()));
            reply::json(&sources.collect())
        }

        "/query" => reply::json(&bootstrap(engine)),
        "/metrics" => {
            engine.shared.observed.scrapes.add(1);
            reply::text(StatusCode::OK, metrics::render(engine))
        }
        _ => stored_response(engine, path),
    }
}

/// Mooncake's list of a prefill worker's engines. Each node's server counts from its own first rank.
fn bootstrap(engine: &Engine) -> Value {
    let rank = |rank: u16| {
        let workers = Peer::of(&engine.config).notify_addresses(rank).enumerate();
        let addresses: Value = workers
            .map(|(tp, address)| (tp.to_string(), json!({"0": address})))
            .collect();
        (
            (rank - engine.config.ranks_with_one_bootstrap().start).to_string(),
            json!({"engine_id": engine.id_of(rank), "worker_addr": addresses}),
        )
    };
    engine.config.ranks_with_one_bootstrap().map(rank).collect()
}

fn stored_response(engine: &Engine, path: &str) -> Reply {
    let id = path
        .strip_prefix("/v1/responses/")
        .map(|id| percent_encoding::percent_decode_str(id).decode_utf8_lossy());
    match id.filter(|id| engine.stored_responses.contains(id)) {
        Some(id) => {
            let background = engine.background.borrow().get(&*id).cloned();
            reply::json(&background.unwrap_or_else(|| json!({"id": id, "object": "response"})))
        }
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
        ("/tokenize", None)
            if body["model"]
                .as_str()
                .is_some_and(|model| !engine.serves(model)) =>
        {
            let message = format!("The model {} does not exist.", body["model"]);
            reply::error(StatusCode::NOT_FOUND, &message)
        }
        ("/tokenize", None) => {
            let tokens = tokenizer::render(body);
            reply::json(
                &json!({"count": tokens.len(), "max_model_len": engine.config.max_model_len, "tokens": tokens}),
            )
        }
        ("/detokenize", None) => {
            reply::json(&json!({"prompt": model::decode(tokenizer::tokenize([&body["tokens"]]))}))
        }
        ("/reset_prefix_cache", None) => reset_prefix_cache(engine),
        (path, None) if path.ends_with("/render") => rendered(path, body),
        (path, None) => match path.strip_suffix("/cancel") {
            Some(path) => stored_response(engine, path),
            None => {
                change(engine, path, body);
                reply::json(&json!({"route": path}))
            }
        },
    }
}

/// An engine keeps its cache while any block is held. Older releases do not say so.
fn reset_prefix_cache(engine: &Engine) -> Reply {
    let success = engine.shared.observed.blocks_used.get() == 0;
    if success {
        engine.empty_caches();
    }
    match engine.config.is_before_0_35() {
        true => reply::text(StatusCode::OK, String::new()),
        false => reply::json(&json!({"success": success})),
    }
}

fn change(engine: &Engine, path: &str, body: &Value) {
    let adapter = body["lora_name"].as_str();
    match path {
        "/v1/load_lora_adapter" => engine
            .adapters
            .borrow_mut()
            .extend(adapter.map(str::to_owned)),
        "/v1/unload_lora_adapter" => engine
            .adapters
            .borrow_mut()
            .retain(|name| Some(&**name) != adapter),
        _ => {}
    }
}

/// Written without a `Value`, as vllm-router asks every worker for this on every request.
fn rendered(path: &str, body: &Value) -> Reply {
    let ids = serde_json::to_string(&tokenizer::render(body)).expect("numbers are JSON");
    let one = format!(r#"{{"route":"{path}","token_ids":{ids}}}"#);
    reply::json_text(if path == "/v1/completions/render" {
        format!("[{one}]")
    } else {
        one
    })
}

fn models(engine: &Engine) -> Value {
    let (config, adapters) = (&engine.config, engine.adapters.borrow());
    let card = |name: &String, parent: Option<&String>| {
        json!({
            "id": name, "object": "model", "created": 1, "owned_by": "vllm", "root": if config.is_sglang() { name } else { &config.root }, "parent": parent,
            "max_model_len": config.max_model_len,
        })
    };
    let adapters = adapters.iter().map(|name| card(name, Some(&config.model)));
    let cards: Value = [card(&config.model, None)]
        .into_iter()
        .chain(adapters)
        .collect();
    json!({"object": "list", "data": cards})
}
