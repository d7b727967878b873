//! Traffic that needs no trace.

use std::time::Duration;

use fastrand::Rng;

use super::{
    Prompt, Turn,
    weka::{SLACK_TOKENS, SYSTEM_TOKENS},
};
use crate::bench::workloads::pause;

const BLOCK_TOKENS: u64 = 256;

fn prompt(session: u64, tokens: u64, shared_tokens: u64) -> Prompt {
    Prompt {
        tokens,
        block_tokens: BLOCK_TOKENS,
        ids: (0..tokens.div_ceil(BLOCK_TOKENS) as u32).collect(),
        shared_blocks: (shared_tokens / BLOCK_TOKENS) as usize,
        session,
    }
}

/// Sessions whose every turn repeats the last one and adds a little.
pub fn agents(count: u64, rng: &mut Rng) -> Vec<Vec<Turn>> {
    let session = |number| {
        let (mut tokens, mut added) = (SYSTEM_TOKENS, rng.u64(20_000..120_000));
        let turns = (0..rng.u32(10..40)).map(|_| {
            tokens += added;
            Turn {
                pause: pause(rng, Duration::from_secs(20)).min(Duration::from_secs(60)),
                prompt: prompt(number, tokens, SYSTEM_TOKENS),
                output: rng.u64(100..500),
                allowed_tokens: SLACK_TOKENS
                    + 2 * std::mem::replace(&mut added, rng.u64(300..3000)),
                tenant: None,
            }
        });
        turns.collect()
    };
    (1..=count).map(session).collect()
}

/// One request that shares nothing with any of another number.
pub fn unrelated(number: u64, tokens: u64, output: u64) -> Turn {
    Turn {
        pause: Duration::ZERO,
        prompt: prompt(number, tokens, 0),
        output,
        allowed_tokens: 3 * tokens,
        tenant: None,
    }
}

/// Unrelated requests that arrive at random, with prompts from 500 to 64,000 tokens.
pub fn mixed_lengths(tokens_per_second: f64, length: Duration, rng: &mut Rng) -> Vec<Vec<Turn>> {
    const MEAN_TOKENS: u64 = 13_000;
    let gap = Duration::from_secs_f64(MEAN_TOKENS as f64 / tokens_per_second);
    let (mut sessions, mut at) = (Vec::new(), Duration::ZERO);
    while at < length {
        let tokens = (500.0 * 128_f64.powf(rng.f64())) as u64;
        sessions.push(vec![Turn {
            pause: at,
            allowed_tokens: MEAN_TOKENS + 2 * tokens,
            ..unrelated(sessions.len() as u64 + 1, tokens, rng.u64(50..400))
        }]);
        at += pause(rng, gap);
    }
    sessions
}
