//! Knows an SGLang worker by its `/model_info`, and reads how it was started from its `/server_info`.

use std::sync::Arc;

use serde_json::Value;

use crate::{
    config::MAX_PARALLEL_SIZE,
    engine::{Identity, Prober},
    fleet::{CacheConfig, Launch, PriorityOrder, Worker, pairing::groups::name_for_root},
    role::Role,
};

const MAX_NAME: usize = 64;

/// `/server_info` waits for the scheduler, so a busy worker may answer only the first question in time.
pub(super) async fn identify(prober: &Prober, worker: &Arc<Worker>) -> Identity {
    let checks = prober.checks();
    let ask = |path| prober.upstream.get_json(worker, path, &checks);
    let Some(model) = ask("/model_info").await else {
        return Identity::Unanswered;
    };
    let Some(path) = model["model_path"].as_str() else {
        return Identity::OtherEngine;
    };
    let answer = ask("/server_info").await;
    let settings = answer.as_ref().unwrap_or(&model);
    prober.fleet.learn(worker, |info| {
        let launch = launch(settings, path, worker.spec.role);

        (info.launch, info.cache) = (Some(launch.into()), Some(cache(settings)));
    });
    Identity::ThisEngine {
        ranks: ranks(settings),
        is_complete: answer.is_some(),
    }
}

fn name(value: &Value) -> Option<&str> {
    value.as_str().filter(|name| name.len() <= MAX_NAME)
}

fn number<T: TryFrom<u64>>(value: &Value) -> Option<T> {
    value.as_u64()?.try_into().ok()
}

/// Replicas and groups of DP attention are both ranks, and at most one of the two sizes is above 1.
fn ranks(settings: &Value) -> Option<u16> {
    let replicas: u16 = number(&settings["dp_size"])?;
    let ranks = replicas.checked_mul(number(&settings["attn_dp_size"]).unwrap_or(1))?;
    (1..=MAX_PARALLEL_SIZE).contains(&ranks).then_some(ranks)
}

fn launch(settings: &Value, path: &str, named_role: Role) -> Launch {
    let is_on = |name| settings[name] == true;
    let order = match is_on("schedule_low_priority_values_first") {
        true => PriorityOrder::LowestFirst,
        false => PriorityOrder::HighestFirst,
    };
    Launch {
        role: match name(&settings["disaggregation_mode"]) {
            Some("prefill") => Role::Prefill,
            Some("decode") => Role::Decode,
            Some(_) => Role::Regular,
            None => named_role,
        },
        // No vLLM worker has this root, so each engine's workers are a group that can be given a weight.
        root: name_for_root(&format!("sglang:{path}")),
        transport: name(&settings["disaggregation_transfer_backend"]).map(Into::into),
        bootstrap_port: number(&settings["disaggregation_bootstrap_port"]),
        priority_order: is_on("enable_priority_scheduling").then_some(order),
        lacks_prefix_cache: is_on("disable_radix_cache"),
        has_several_api_servers: settings["tokenizer_worker_num"].as_u64() > Some(1),
    }
}

fn cache(settings: &Value) -> CacheConfig {
    let stated = |member| name(&settings[member]).filter(|&name| name != "auto");
    let dtype = stated("kv_cache_dtype")
        .or_else(|| stated("dtype"))
        .map(|name| match name {
            "bf16" => "bfloat16",
            "half" => "float16",
            "float" => "float32",
            name => name,
        });
    CacheConfig {
        block_size: number(&settings["page_size"]),
        dtype: dtype.map(Into::into),
        is_hybrid: false,
        is_consumer: false,
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn ranks_are_replicas_or_groups_of_attention_and_must_be_in_range() {
        for (settings, expected) in [
            (json!({"dp_size": 4, "attn_dp_size": 1}), Some(4)),
            (json!({"dp_size": 1, "attn_dp_size": 8}), Some(8)),
            (json!({"dp_size": 2}), Some(2)),
            (json!({"dp_size": 0}), None),
            (json!({"dp_size": 60000, "attn_dp_size": 2}), None),
            (json!(null), None),
        ] {
            assert_eq!(ranks(&settings), expected, "{settings}");
        }
    }

    #[test]
    fn the_cache_has_the_models_type_unless_it_names_its_own() {
        for (own, models, expected) in [
            ("auto", "auto", None),
            ("auto", "half", Some("float16")),
            ("bf16", "float32", Some("bfloat16")),
        ] {
            let settings = json!({"kv_cache_dtype": own, "dtype": models});
            assert_eq!(cache(&settings).dtype.as_deref(), expected);
        }
    }
}
