//! Turns a trace in the format of the Mooncake paper into a workload for the routing benchmark.

use std::{fs, path::Path, time::Duration};

use anyhow::{Context, Result, ensure};
use fastrand::Rng;
use serde::Deserialize;

use crate::bench::workloads::{Settings, Turn, Workload, text};
use crate::sim::tokenizer::BYTES_PER_TOKEN;

const PREFILL_WORKERS: usize = 8;
const CACHE_TOKENS: u64 = 1_000_000;
const LENGTH: Duration = Duration::from_secs(36);
const TOKENS_PER_ID: usize = 512;

#[derive(Deserialize)]
struct Line {
    timestamp: f64,
    input_length: usize,
    /// Each stands for a block together with all before it, so equal ids mean a shared prefix.
    hash_ids: Vec<u64>,
}

impl Line {
    fn prompt(&self) -> String {
        let mut prompt = String::new();
        for &id in &self.hash_ids {
            prompt += &text(&mut Rng::with_seed(id), TOKENS_PER_ID);
        }
        prompt.truncate(self.input_length * BYTES_PER_TOKEN);
        prompt
    }
}

/// When each request arrives, as a share of the whole trace. Timestamps come in ticks, so the
/// requests of a tick are spread evenly until the next one.
fn arrivals(lines: &[Line]) -> Vec<f64> {
    let mut ticks = lines.chunk_by(|a, b| a.timestamp == b.timestamp).peekable();
    let (mut times, mut start, mut width) = (Vec::new(), 0.0, 1.0);
    while let Some(tick) = ticks.next() {
        if let Some(next) = ticks.peek() {
            width = next[0].timestamp - tick[0].timestamp;
        }
        let gap = width / tick.len() as f64;
        times.extend((0..tick.len()).map(|index| start + gap * index as f64));
        start += width;
    }
    times.into_iter().map(|time| time / start).collect()
}

/// Reads at most `limit` requests. Workers get the speed that gives the load with no cache.
pub fn read(path: &Path, limit: Option<usize>, settings: &Settings) -> Result<Workload> {
    let file = fs::read(path).with_context(|| format!("cannot read {}", path.display()))?;
    let lines: Vec<Line> = serde_json::Deserializer::from_slice(&file)
        .into_iter()
        .take(limit.unwrap_or(usize::MAX))
        .collect::<Result<_, _>>()
        .with_context(|| format!("{} is not a trace", path.display()))?;
    let tokens: usize = lines.iter().map(|line| line.input_length).sum();
    ensure!(tokens > 0, "the trace has no prompts");
    ensure!(
        lines.is_sorted_by_key(|line| line.timestamp),
        "the trace is not in order of time"
    );

    let mut ids: Vec<_> = lines.iter().flat_map(|line| &line.hash_ids).collect();
    let blocks = ids.len();
    ids.sort_unstable();
    ids.dedup();
    let (load, length) = (
        settings.load.unwrap_or(1.0),
        settings.length.unwrap_or(LENGTH),
    );
    let conversations = lines.iter().zip(arrivals(&lines)).map(|(line, share)| {
        vec![Turn {
            at: length.mul_f64(share),
            added: vec![("user", line.prompt().into())],
        }]
    });
    Ok(Workload {
        name: "Trace",
        prefill_workers: PREFILL_WORKERS,
        cache_tokens: settings.cache_tokens.unwrap_or(CACHE_TOKENS),
        token_time: length.mul_f64(load * PREFILL_WORKERS as f64 / tokens as f64),
        least_load: load * ids.len() as f64 / blocks as f64,
        length,
        warm_up: length / 4,
        conversations: conversations.collect(),
    })
}
