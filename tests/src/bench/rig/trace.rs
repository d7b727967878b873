//! Turns a trace in the format of the Mooncake paper into a workload for the routing benchmark.

use std::{path::Path, time::Duration};

use anyhow::Result;
use fastrand::Rng;

use crate::{
    bench::workloads::{Settings, Turn, Workload, text},
    sim::tokenizer::BYTES_PER_TOKEN,
    traffic::mooncake::{self, Line, TOKENS_PER_ID},
};

const PREFILL_WORKERS: usize = 8;
const CACHE_TOKENS: u64 = 1_000_000;
const LENGTH: Duration = Duration::from_secs(36);

fn prompt_of(line: &Line) -> String {
    let mut prompt = String::new();
    for &id in &line.hash_ids {
        prompt += &text(&mut Rng::with_seed(id.into()), TOKENS_PER_ID as usize);
    }
    prompt.truncate(line.input_length as usize * BYTES_PER_TOKEN);
    prompt
}

/// Reads at most `limit` requests. Workers get the speed that gives the load with no cache.
pub fn read(path: &Path, limit: Option<usize>, settings: &Settings) -> Result<Workload> {
    let lines = mooncake::read(path, limit)?;
    let tokens: u64 = lines.iter().map(|(_, line)| line.input_length).sum();

    let mut ids: Vec<_> = lines.iter().flat_map(|(_, line)| &line.hash_ids).collect();
    let blocks = ids.len();
    ids.sort_unstable();
    ids.dedup();
    let (load, length) = (
        settings.load.unwrap_or(1.0),
        settings.length.unwrap_or(LENGTH),
    );
    let conversations = lines.iter().map(|(share, line)| {
        vec![Turn {
            at: length.mul_f64(*share),
            added: vec![("user", prompt_of(line).into())],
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
