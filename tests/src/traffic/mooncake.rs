//! Reads a trace in the format of the Mooncake paper: one request on each line.

use std::{fs, path::Path, time::Duration};

use anyhow::{Context, Result, ensure};
use serde::Deserialize;

use super::{Prompt, Turn};

pub const TOKENS_PER_ID: u64 = 512;

#[derive(Deserialize)]
pub struct Line {
    timestamp: f64,
    pub input_length: u64,
    #[serde(default)]
    output_length: u64,
    /// Each stands for a block together with all before it, so equal ids mean a shared prefix.
    pub hash_ids: Vec<u32>,
}

/// Reads at most `limit` requests. Each comes with when it arrives, as a share of the whole trace.
pub fn read(path: &Path, limit: Option<usize>) -> Result<Vec<(f64, Line)>> {
    let file = fs::read(path).with_context(|| format!("cannot read {}", path.display()))?;
    let lines: Vec<Line> = serde_json::Deserializer::from_slice(&file)
        .into_iter()
        .take(limit.unwrap_or(usize::MAX))
        .collect::<Result<_, _>>()
        .with_context(|| format!("{} is not a trace", path.display()))?;
    ensure!(
        lines.iter().any(|line| line.input_length > 0),
        "the trace has no prompts"
    );
    ensure!(
        lines.is_sorted_by_key(|line| line.timestamp),
        "the trace is not in order of time"
    );
    Ok(arrivals(&lines).into_iter().zip(lines).collect())
}

/// Timestamps come in ticks, so the requests of a tick are spread evenly until the next one.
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

impl Line {
    pub fn turn(&self, at: Duration, mean_tokens: u64) -> Turn {
        Turn {
            pause: at,
            prompt: Prompt {
                tokens: self.input_length,
                block_tokens: TOKENS_PER_ID,
                ids: self.hash_ids[..].into(),
                shared_blocks: 0,
                session: 0,
            },
            output: self.output_length.max(1),
            allowed_tokens: mean_tokens + 2 * self.input_length,
            tenant: None,
        }
    }
}
