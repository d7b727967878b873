//! Seeded chat traffic for the routing benchmark.

use std::{rc::Rc, time::Duration};

use fastrand::Rng;
use serde_json::{Value, json};

use crate::sim::tokenizer::BYTES_PER_TOKEN;

const PREFILL_WORKERS: usize = 4;
/// Of prefill's time, if no token were ever computed twice.
const LOAD: f64 = 0.8;
const LENGTH: Duration = Duration::from_secs(20);

/// What the command line may change about a workload.
#[derive(clap::Args)]
pub struct Settings {
    /// How busy prefill would be: with no cache for a trace [default: 1], and with no token computed twice for a seeded workload [default: 0.8]
    #[arg(long, value_name = "SHARE", value_parser = positive)]
    pub load: Option<f64>,
    /// The size of each prefill worker's cache [default: the workload's own]
    #[arg(long, value_name = "TOKENS", value_parser = clap::value_parser!(u64).range(1..))]
    pub cache_tokens: Option<u64>,
    /// The length of a run, into which a trace is squeezed [default: 36 for a trace, else 20]
    #[arg(long = "seconds", value_name = "SECS", value_parser = |text: &str| positive(text).map(Duration::from_secs_f64))]
    pub length: Option<Duration>,
}

pub fn positive(text: &str) -> Result<f64, &'static str> {
    let number = text
        .parse()
        .ok()
        .filter(|&number: &f64| number.is_finite() && number > 0.0);
    number.ok_or("expected a positive number")
}

/// One request. In a conversation it also waits for the one before.
pub struct Turn {
    pub at: Duration,
    /// Messages that it adds to the conversation, with their roles.
    pub added: Vec<(&'static str, Rc<str>)>,
}

pub struct Workload {
    pub name: &'static str,
    pub prefill_workers: usize,
    pub cache_tokens: u64,
    pub token_time: Duration,
    /// The share of its time that prefill would be busy if no token were ever computed twice.
    pub least_load: f64,
    pub length: Duration,
    /// Caches are cold until then, so earlier requests are left out.
    pub warm_up: Duration,
    pub conversations: Vec<Vec<Turn>>,
}

pub fn body(turns: &[Turn]) -> Value {
    let messages = turns.iter().flat_map(|turn| &turn.added);
    let messages: Value = messages
        .map(|(role, content)| json!({"role": role, "content": content}))
        .collect();
    json!({"model": "sim", "messages": messages, "max_tokens": 4, "stream": true})
}

pub(crate) fn text(rng: &mut Rng, tokens: usize) -> Rc<str> {
    let letter = |at| if at % 6 == 5 { ' ' } else { rng.lowercase() };
    (0..tokens * BYTES_PER_TOKEN)
        .map(letter)
        .collect::<String>()
        .into()
}

pub(crate) fn pause(rng: &mut Rng, mean: Duration) -> Duration {
    mean.mul_f64(-(1.0 - rng.f64()).ln())
}

/// Conversations start at random, at the rate that gives the load if each has `new_tokens`.
fn workload(
    settings: &Settings,
    name: &'static str,
    cache_tokens: u64,
    token_micros: u64,
    new_tokens: u32,
    mut conversation: impl FnMut(&mut Rng, Duration) -> Vec<Turn>,
) -> Workload {
    let (mut rng, token_time) = (Rng::with_seed(1), Duration::from_micros(token_micros));
    let (load, length) = (
        settings.load.unwrap_or(LOAD),
        settings.length.unwrap_or(LENGTH),
    );
    let gap = (token_time * new_tokens).div_f64(load * PREFILL_WORKERS as f64);
    let (mut conversations, mut at) = (Vec::new(), Duration::ZERO);
    while at < length {
        let mut turns = conversation(&mut rng, at);
        turns.retain(|turn| turn.at < length);
        conversations.push(turns);
        at += pause(&mut rng, gap);
    }
    Workload {
        name,
        prefill_workers: PREFILL_WORKERS,
        cache_tokens: settings.cache_tokens.unwrap_or(cache_tokens),
        token_time,
        least_load: load,
        length,
        warm_up: length / 5,
        conversations,
    }
}

pub fn all(settings: &Settings) -> [Workload; 4] {
    let mut rng = Rng::with_seed(2);
    let greeting = text(&mut rng, 200);
    let multi_turn = workload(
        settings,
        "Multi-turn chat",
        200_000,
        30,
        1200 + 5 * 600,
        |rng, mut at| {
            let mut turns = vec![Turn {
                at,
                added: vec![("system", greeting.clone()), ("user", text(rng, 1200))],
            }];
            for _ in 0..5 {
                at += Duration::from_millis(200) + pause(rng, Duration::from_millis(500));
                turns.push(Turn {
                    at,
                    added: vec![("assistant", text(rng, 300)), ("user", text(rng, 300))],
                });
            }
            turns
        },
    );

    // The nth most popular is used 1/n as often as the first.
    let systems: Vec<_> = (1..=12)
        .flat_map(|rank| vec![text(&mut rng, 4000); 120 / rank])
        .collect();
    let shared = workload(
        settings,
        "Shared system prompts",
        40_000,
        40,
        500,
        |rng, at| {
            let (system, length) = (
                systems[rng.usize(..systems.len())].clone(),
                rng.usize(250..750),
            );
            vec![Turn {
                at,
                added: vec![("system", system), ("user", text(rng, length))],
            }]
        },
    );

    let single = |rng: &mut Rng, at, tokens| {
        vec![Turn {
            at,
            added: vec![("user", text(rng, tokens))],
        }]
    };
    let unrelated = workload(
        settings,
        "Unrelated prompts",
        200_000,
        20,
        1000,
        |rng, at| {
            let length = rng.usize(200..1800);
            single(rng, at, length)
        },
    );
    let mut count = 0;
    let mixed = workload(
        settings,
        "1% of 100k tokens",
        200_000,
        8,
        1000 + 990,
        |rng, at| {
            count += 1;
            let length = if count % 100 == 0 {
                100_000
            } else {
                rng.usize(500..1500)
            };
            single(rng, at, length)
        },
    );
    [multi_turn, shared, unrelated, mixed]
}
