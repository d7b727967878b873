//! Parses a worker's `/metrics`. Only the series that `excerpt.rs` names get this far.

use std::{
    collections::{BTreeMap, BTreeSet},
    num::NonZeroU16,
    sync::Arc,
    time::Duration,
};

use super::excerpt::Excerpt;
use crate::{
    engine::{Prober, Reading},
    fleet::{CacheConfig, LoadReport, OwnedRanks, ProcessReading, Sequences, Worker},
};

/// Far above any real engine's gauges, and low enough that no sum of loads overflows.
const MAX_GAUGE: f64 = 1e6;

pub(super) async fn read(prober: &Prober, worker: &Arc<Worker>) -> Option<Reading> {
    let excerpt = Excerpt::fetch(prober, worker).await?;
    Some(Reading {
        bytes_read: excerpt.bytes_read,
        ..parse(&excerpt.text(), worker.loads.len())
    })
}

fn label<'a>(labels: &'a str, name: &str) -> Option<&'a str> {
    let value = labels
        .split(',')
        .find_map(|pair| pair.strip_prefix(name)?.strip_prefix("=\""))?;
    value.strip_suffix('"')
}

/// A vLLM sample's name, labels and value.
fn sample(line: &str) -> Option<(&str, &str, f64)> {
    let line = line.strip_prefix("vllm:")?;
    let (series, value) = line.rsplit_once(' ')?;
    let (name, labels) = series.split_once('{').unwrap_or((series, ""));
    let value: f64 = value.parse().ok()?;
    (value.is_finite() && value >= 0.0).then_some((name, labels.trim_end_matches('}'), value))
}

/// Whether a worker's metrics give the sleep state of its engines, and all of them are awake.
pub(super) fn says_awake(text: &str) -> bool {
    let samples = text.lines().filter_map(sample);
    let awake = samples.filter(|&(name, labels, _)| {
        name == "engine_sleep_state" && label(labels, "sleep_state") == Some("awake")
    });
    awake.map(|(_, _, value)| value).reduce(f64::min) == Some(1.0)
}

/// The ranks that a worker's metrics are labelled with, unless there are none or they have gaps.
fn owned_ranks(text: &str) -> Option<OwnedRanks> {
    let engines: BTreeSet<u16> = text
        .lines()
        .filter_map(sample)
        .filter(|&(name, ..)| name == "num_requests_running")
        .filter_map(|(_, labels, _)| label(labels, "engine")?.parse().ok())
        .collect();
    let (&first, &last) = engines.first().zip(engines.last())?;
    let count = NonZeroU16::new(engines.len().try_into().ok()?)?;
    (last - first == count.get() - 1).then_some(OwnedRanks { first, count })
}

fn cache_config(text: &str) -> Option<CacheConfig> {
    const MAX_NAME: usize = 64;
    let mut samples = text.lines().filter_map(sample);
    let (_, labels, _) = samples.find(|&(name, ..)| name == "cache_config_info")?;
    let number = |name| label(labels, name)?.parse::<u32>().ok();
    let dtype = label(labels, "cache_dtype").filter(|name| name.len() <= MAX_NAME);
    Some(CacheConfig {
        block_size: number("block_size"),
        dtype: dtype.map(Into::into),
        is_hybrid: number("mamba_block_size").is_some(),
        is_consumer: (text.lines().filter_map(sample))
            .any(|(name, ..)| name == "num_requests_kv_fetch_by_stage"),
    })
}

/// In milliseconds since 1970.
fn start_time(text: &str) -> Option<u64> {
    let mut lines = text.lines();
    let seconds = lines.find_map(|line| line.strip_prefix("process_start_time_seconds "))?;
    let since_1970 = Duration::try_from_secs_f64(seconds.parse().ok()?).ok()?;
    since_1970.as_millis().try_into().ok()
}

fn parse(text: &str, ranks: usize) -> Reading {
    let (mut engines, mut prompt_tokens) = (BTreeMap::<u16, LoadReport>::new(), 0.0);
    let (mut stated_sizes, mut sequences) = (BTreeMap::new(), BTreeMap::<u16, Sequences>::new());
    let mut generated = None;
    for (name, labels, value) in text.lines().filter_map(sample) {
        let number = |name| label(labels, name).and_then(|text| text.parse::<u32>().ok());
        let engine = || number("engine").unwrap_or(0) as u16;
        match name {
            "num_requests_running" | "num_requests_waiting" => {
                let report = engines.entry(engine()).or_default();
                report.requests = (f64::from(report.requests) + value).min(MAX_GAUGE) as u32;
                if name == "num_requests_running" {
                    sequences.entry(engine()).or_default().running = value.min(MAX_GAUGE) as u32;
                }
            }
            "num_requests_waiting_by_reason" if label(labels, "reason") == Some("capacity") => {
                sequences.entry(engine()).or_default().queued = value as u32;
            }
            "kv_cache_usage_perc" => engines.entry(engine()).or_default().kv_usage = value.min(1.0),
            "cache_config_info" => {
                let report = engines.entry(engine()).or_default();
                let size = number("num_gpu_blocks").zip(number("block_size"));
                report.kv_tokens = size
                    .and_then(|(blocks, tokens)| blocks.checked_mul(tokens))
                    .filter(|&tokens| tokens > 0);
                let stated = number("kv_cache_size_tokens").filter(|&tokens| tokens > 0);
                stated_sizes.extend(stated.map(|tokens| (engine(), tokens)));
                report.lacks_prefix_cache = label(labels, "enable_prefix_caching") == Some("False");
            }
            "prompt_tokens_total" => prompt_tokens += value,
            "generation_tokens_total" => *generated.get_or_insert(0.0) += value,
            _ => {}
        }
    }
    // Each engine's line gives the total blocks of all engines behind its API server. A size
    // in tokens is for one engine, and unlike the blocks it is right for hybrid models too.
    let count = engines.len() as u32;
    for (engine, report) in &mut engines {
        let from_blocks = report.kv_tokens.map(|tokens| tokens / count);
        report.kv_tokens = stated_sizes.get(engine).copied().or(from_blocks);
    }
    // A second node numbers its engines from its first rank, so we go by their order. If we
    // see the worker as one slot, it balances over its engines itself, and they are summed.
    let mut engines = engines.into_values();
    let mut ranks: Vec<_> = engines.by_ref().take(ranks).collect();
    if let [only] = &mut ranks[..] {
        for engine in engines {
            let requests = only.requests.saturating_add(engine.requests);
            only.requests = requests.min(MAX_GAUGE as u32);
            only.kv_usage = only.kv_usage.min(engine.kv_usage);
        }
    }
    if sequences.len() != ranks.len() {
        sequences.clear();
    }
    Reading {
        cache: cache_config(text),
        owned_ranks: owned_ranks(text),
        bytes_read: 0,
        ranks,
        sequences: sequences.into_values().collect(),
        generated: generated.map(|tokens: f64| tokens as u64),
        process: ProcessReading {
            started_at: start_time(text),
            prompt_tokens: prompt_tokens as u64,
        },
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const TEXT: &str = r#"# HELP vllm:num_requests_running Number of requests in model execution batches.
vllm:num_requests_running{engine="10",model_name="a b"} 5.0
vllm:num_requests_running{engine="9",model_name="a b"} 1.0
vllm:num_requests_waiting{engine="9",model_name="a b"} 2.0
vllm:num_requests_waiting{engine="10",model_name="a b"} NaN
vllm:num_requests_waiting_by_reason{engine="9",reason="capacity"} 2.0
vllm:kv_cache_usage_perc{engine="9",model_name="a b"} 0.25
vllm:kv_cache_usage_perc{engine="10",model_name="a b"} 1e300
vllm:prompt_tokens_total{engine="9"} 70.0
vllm:prompt_tokens_total{engine="10"} 7.0
vllm:cache_config_info{block_size="16",enable_prefix_caching="False",engine="9",mamba_block_size="None",num_gpu_blocks="100"} 1.0
vllm:cache_config_info{block_size="16",enable_prefix_caching="True",engine="10",num_gpu_blocks="None"} 1.0
"#;

    #[test]
    fn a_cache_size_in_tokens_is_preferred_to_the_blocks_and_is_not_divided() {
        let text = r#"vllm:cache_config_info{block_size="16",engine="0",kv_cache_size_tokens="300",num_gpu_blocks="100"} 1.0
vllm:cache_config_info{block_size="16",engine="1",kv_cache_size_tokens="None",num_gpu_blocks="100"} 1.0"#;
        let ranks = parse(text, 2).ranks;
        let sizes: Vec<_> = ranks.iter().map(|rank| rank.kv_tokens).collect();
        assert_eq!(sizes, [Some(300), Some(800)]);
    }

    #[test]
    fn a_worker_owns_the_ranks_that_label_its_metrics() {
        let owned = |text: &str| owned_ranks(text).map(|ranks| (ranks.first, ranks.count.get()));
        assert_eq!(owned(TEXT), Some((9, 2)));
        assert_eq!(owned(&TEXT.replace("\"10\"", "\"11\"")), None);
        assert_eq!(owned("vllm:num_requests_running 1.0"), None);
    }

    #[test]
    fn engines_are_ranks_in_their_order_and_junk_is_left_out() {
        let first = LoadReport {
            requests: 3,
            kv_usage: 0.25,
            kv_tokens: Some(800),
            lacks_prefix_cache: true,
            max_sequences: None,
        };
        let second = LoadReport {
            requests: 5,
            kv_usage: 1.0,
            ..LoadReport::default()
        };
        let reading = parse(TEXT, 2);
        let sequences = [(1, 2), (5, 0)].map(|(running, queued)| Sequences { running, queued });
        assert_eq!(reading.sequences, sequences);
        assert_eq!(
            (reading.ranks, reading.process.prompt_tokens),
            (vec![first, second], 77)
        );
        assert_eq!(
            parse(TEXT, 1).ranks,
            [LoadReport {
                requests: 8,
                ..first
            }]
        );
        assert_eq!(parse("<html>vllm: 1\nvllm:", 1).ranks, []);
    }
}
