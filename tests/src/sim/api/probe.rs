//! Answers the proxy's request for a fingerprint. It draws no fault and counts as no leg, so that a
//! test's own requests are all that it has to reckon with.

use hyper::{HeaderMap, StatusCode};
use serde_json::{Value, json};

use crate::sim::{
    Fault,
    engine::Engine,
    kv_format::Dtype,
    reply::{self, Reply},
    tokenizer,
};

pub(crate) fn is_probe(headers: &HeaderMap) -> bool {
    headers.contains_key("x-pdproxy-probe")
}

pub(crate) async fn serve(engine: &Engine, path: &str, body: &Value) -> Reply {
    if engine.has(Fault::NoProbes) {
        return reply::error(StatusCode::FORBIDDEN, "a simulated fault");
    }
    if path == "/tokenize" {
        if engine.has(Fault::NoTemplate) {
            return reply::error(StatusCode::INTERNAL_SERVER_ERROR, "a simulated fault");
        }
        let template = &engine.config.template;
        let tokens = tokenizer::tokenize([&template.as_str().into(), &body["messages"]]);
        return reply::json(&json!({"tokens": tokens, "token_strs": [template]}));
    }
    if engine.has(Fault::Hung) {
        return std::future::pending().await;
    }
    if engine.has(Fault::Asleep) {
        return reply::error(StatusCode::SERVICE_UNAVAILABLE, "Generation is paused");
    }
    let config = &engine.config;
    engine.expect(
        !config.mode.is_moriio() || !config.is_before_0_35(),
        "this release cannot take a request without params",
    );
    let tokens = tokenizer::render(body).len();
    let counted = &engine.ranks[usize::from(config.ranks().start)].prompt_tokens;
    counted.update(|count| count + tokens as u64);
    engine.shared.observed.probes.add(1);
    let experts = config.routed_experts.then_some("AAAA");
    let tp = if config.tp > 1 {
        format!("-tp{}", config.tp)
    } else {
        String::new()
    };
    reply::json(&json!({
        "choices": [{"logprobs": logprobs(engine, tokens), "routed_experts": experts}],
        "system_fingerprint": format!("vllm-{}{tp}-0eef4135", config.vllm_version),
    }))
}

/// Logits between 8 and 16 that follow from the weights, rounded as the model's type rounds them.
fn logprobs(engine: &Engine, tokens: usize) -> Value {
    let mut model = fastrand::Rng::with_seed(engine.weights());
    let steps = match engine.config.format.dtype {
        Dtype::Bfloat16 => 16.0,
        Dtype::Float16 => 128.0,
    };
    let top = (0..tokens).map(|_| {
        let logprob = |name| (name, (model.f64() * 8.0 * steps).round() / steps - 9.3);
        Value::from_iter(["own", "a", "b", "c", "d"].map(logprob))
    });
    let top: Vec<_> = [Value::Null].into_iter().chain(top).collect();
    let own: Vec<_> = top.iter().map(|top| &top["own"]).collect();
    json!({"token_logprobs": own, "top_logprobs": top})
}
