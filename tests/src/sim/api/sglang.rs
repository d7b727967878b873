//! What SGLang's API server does otherwise than vLLM's.

use std::time::{Duration, UNIX_EPOCH};

use hyper::{HeaderMap, StatusCode};
use serde_json::{Value, json};
use tokio::time::sleep;

use super::{
    reply::{self, Reply},
    request::{Rejection, Request, bad_request},
};
use crate::sim::{Api, Fault, Role, cache::TOKENS_PER_BLOCK, engine::Engine, model, tokenizer};

/// Answers the routes that differ, apart from those that generate text.
pub(super) async fn route(engine: &Engine, path: &str, body: &Value) -> Option<Reply> {
    let observed = &engine.shared.observed;
    let status = |is_up| {
        reply::text(
            if is_up {
                StatusCode::OK
            } else {
                StatusCode::SERVICE_UNAVAILABLE
            },
            String::new(),
        )
    };
    Some(match path {
        "/ready" => {
            observed.health_checks.add(1);
            status(
                !engine.has(Fault::Unhealthy)
                    && !engine.has(Fault::Asleep)
                    && !engine.failed_test.get(),
            )
        }
        "/health" | "/health_generate" => {
            sleep(Duration::from_secs(1)).await;
            engine.failed_test.set(engine.has(Fault::Hung));
            status(!engine.has(Fault::Unhealthy) && !engine.failed_test.get())
        }
        "/model_info" | "/get_model_info" => {
            reply::json(&json!({"model_path": engine.config.root}))
        }
        "/server_info" => reply::json(&settings(engine)),
        "/v1/loads" => {
            observed.scrapes.add(1);
            reply::json(&loads(engine))
        }
        "/flush_cache" if observed.running.get() > 0 => {
            reply::text(StatusCode::BAD_REQUEST, "Flush cache failed.\n".into())
        }
        "/flush_cache" => {
            engine.empty_caches();
            reply::text(StatusCode::OK, "Cache flushed.\n".into())
        }
        "/load_lora_adapter" => {
            engine
                .adapters
                .borrow_mut()
                .extend(body["lora_name"].as_str().map(str::to_owned));
            reply::json(&json!({"success": true}))
        }
        "/detokenize" if body.get("model").is_some_and(Value::is_null) => {
            reply::error(StatusCode::BAD_REQUEST, "model must be a string")
        }
        "/detokenize" => {
            reply::json(&json!({"text": model::decode(tokenizer::tokenize([&body["tokens"]]))}))
        }
        "/version"
        | "/metrics"
        | "/is_sleeping"
        | "/kv_event_sources"
        | "/reset_prefix_cache"
        | "/v1/load_lora_adapter"
        | "/inference/v1/generate" => reply::error(StatusCode::NOT_FOUND, "Not Found"),
        _ => return None,
    })
}

fn settings(engine: &Engine) -> Value {
    let config = &engine.config;
    json!({
        "model_path": config.root,
        "disaggregation_mode": match config.role {
            Role::Prefill => "prefill",
            Role::Decode => "decode",
            Role::Regular => "null",
        },
        "disaggregation_bootstrap_port": config.handshake_port,
        "disaggregation_transfer_backend": config.transfer_backend,
        "dp_size": 1,
        "attn_dp_size": config.dp,
        "page_size": config.format.block_size,
        "dtype": format!("{:?}", config.format.dtype).to_lowercase(),
        "kv_cache_dtype": config.format.kv_cache_dtype,
        "disable_radix_cache": config.role == Role::Decode,
        "enable_priority_scheduling": config.enable_priority_scheduling,
        "schedule_low_priority_values_first": false,
        "tokenizer_worker_num": 1,
    })
}

fn loads(engine: &Engine) -> Value {
    let config = &engine.config;
    let tokens = match config.cache_tokens {
        0 => u64::from(config.blocks) * TOKENS_PER_BLOCK,
        tokens => tokens,
    };
    let loads = engine.ranks.iter().zip(0..).map(|(state, rank)| {
        let running = state.running.get().min(config.max_num_seqs.into());
        json!({
            "dp_rank": rank,
            "num_running_reqs": running,
            "num_waiting_reqs": state.running.get() - running,
            "token_usage": 1.0 - state.pool.available_permits() as f64 / f64::from(config.blocks),
            "max_total_num_tokens": tokens,
            "max_running_requests": config.max_num_seqs,
        })
    });
    let started = engine
        .started_at
        .duration_since(UNIX_EPOCH)
        .unwrap_or_default();
    json!({"process_start_time": (started - config.uptime).as_secs_f64(), "loads": loads.collect::<Value>()})
}

/// Reads a request as SGLang does, and fails as it does.
pub(super) fn apply(
    engine: &Engine,
    request: &mut Request,
    headers: &HeaderMap,
    body: &Value,
) -> Result<(), Rejection> {
    let (role, has_room) = (engine.config.role, !body["bootstrap_room"].is_null());
    engine.expect(
        !headers
            .keys()
            .any(|name| name.as_str().starts_with("x-override-")),
        "a client's header can override the room",
    );
    engine.expect(request.params.is_none(), "it was sent vLLM's params");
    engine.expect(
        has_room || role != Role::Decode,
        "decode cannot serve alone",
    );
    engine.expect(
        !has_room || role != Role::Regular,
        "a plain worker was sent a room",
    );

    let in_header = request
        .rank
        .filter(|_| !matches!(request.api, Api::Messages | Api::NativeGenerate));
    request.rank = in_header.or(body["routed_dp_rank"].as_u64().map(|rank| rank as u16));
    request.params = has_room.then(|| {
        let names = [
            "bootstrap_host",
            "bootstrap_port",
            "bootstrap_room",
            "disagg_prefill_dp_rank",
        ];
        names
            .into_iter()
            .map(|name| (name, body[name].clone()))
            .collect()
    });
    let choices = body["n"].as_u64().or(body["sampling_params"]["n"].as_u64());
    if has_room && choices > Some(1) {
        Err(bad_request(
            "Parallel sampling (n > 1) is not supported under PD disaggregation",
        ))
    } else if request.api == Api::Chat && request.stream && request.returned_ids.is_some() {
        Err(bad_request(
            "return_token_ids is not supported with streaming",
        ))
    } else if !has_room && role != Role::Regular && (role == Role::Decode || request.max_tokens > 1)
    {
        Err(bad_request(
            "Disaggregated request received without bootstrap room id",
        ))
    } else {
        Ok(())
    }
}
