//! The simulated worker's `/metrics`.

use std::time::UNIX_EPOCH;

use crate::sim::{Fault, cache::TOKENS_PER_BLOCK, engine::Engine};

pub(crate) fn render(engine: &Engine) -> String {
    let (observed, config) = (&engine.shared.observed, &engine.config);
    let blocks: u64 = match config.cache_tokens {
        0 => config.blocks.into(),
        tokens => tokens / TOKENS_PER_BLOCK,
    };
    let size = match config.is_before_0_35() {
        true => String::new(),
        false => format!("kv_cache_size_tokens=\"{}\",", blocks * TOKENS_PER_BLOCK),
    };
    // vLLM lists the sum for each engine.
    let blocks = blocks * config.ranks().len() as u64;
    let caches = if config.no_prefix_caching {
        "False"
    } else {
        "True"
    };
    let (block_size, dtype) = (config.format.block_size, &config.format.kv_cache_dtype);
    let recurrent = if config.hybrid { "16" } else { "None" };
    let mut text = String::new();
    for rank in config.ranks().filter(|_| !config.disable_log_stats) {
        let state = &engine.ranks[usize::from(rank)];
        let usage = 1.0 - state.pool.available_permits() as f64 / f64::from(config.blocks);
        let queued = state
            .running
            .get()
            .saturating_sub(config.max_num_seqs.into());
        text += &format!(
            "vllm:num_requests_waiting_by_reason{{engine=\"{rank}\",reason=\"capacity\"}} {queued}.0\n"
        );
        for (name, value) in [
            ("kv_cache_usage_perc", usage),
            (
                "num_requests_running",
                (state.running.get() - queued) as f64,
            ),
            ("num_requests_waiting", queued as f64),
            ("prompt_tokens_total", state.prompt_tokens.get() as f64),
        ] {
            text += &format!(
                "vllm:{name}{{engine=\"{rank}\",model_name=\"{}\"}} {value:?}\n",
                config.model
            );
        }
        if config.is_consumer() && !config.is_before_0_35() {
            text += &format!(
                "vllm:num_requests_kv_fetch_by_stage{{engine=\"{rank}\",stage=\"in_progress\"}} 0.0\n"
            );
        }
        let awake = u8::from(!engine.has(Fault::Asleep));
        text += &format!(
            "vllm:engine_sleep_state{{engine=\"{rank}\",sleep_state=\"awake\"}} {awake}.0\n"
        );
        text += &format!(
            "vllm:cache_config_info{{block_size=\"{block_size}\",cache_dtype=\"{dtype}\",enable_prefix_caching=\"{caches}\",engine=\"{rank}\",{size}mamba_block_size=\"{recurrent}\",num_gpu_blocks=\"{blocks}\"}} 1.0\n"
        );
    }
    if !config.no_start_time {
        let since_1970 = engine
            .started_at
            .duration_since(UNIX_EPOCH)
            .unwrap_or_default();
        text += &format!(
            "process_start_time_seconds {:e}\n",
            (since_1970 - config.uptime).as_secs_f64()
        );
    }
    for (name, counter) in [
        ("vllm:generation_tokens_total", &observed.tokens_generated),
        ("sim_kv_blocks_used", &observed.blocks_used),
        ("sim_expired_holds_total", &observed.expired_holds),
        ("sim_transfers_total", &observed.transfers),
        ("sim_violations_total", &observed.violation_count),
    ] {
        text += &format!("{name} {}\n", counter.get());
    }
    text
}
