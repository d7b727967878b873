//! A worker whose ranks schedule as vLLM does, and take each step together.

use std::{
    cell::{Cell, RefCell},
    collections::VecDeque,
    time::Duration,
};

use pdproxy::replay::Gauges;
use tokio::{
    sync::{Notify, oneshot},
    time::{Instant, sleep_until},
};

use crate::{
    cache::{BLOCK_TOKENS, Cache},
    model::Model,
};

const SHORTEST_STEP: Duration = Duration::from_micros(100);

pub struct Leg {
    pub hashes: Vec<u64>,
    pub prompt: u64,
    pub output: u64,
    /// Its KV comes from prefill.
    pub is_transfer: bool,
    /// It is part of fetching a prefix, so its hits are not counted.
    pub is_fetch: bool,
}

struct Sequence {
    leg: Leg,
    computed: u64,
    generated: u64,
    unhashed: usize,
    /// Until then its KV is on the way.
    ready_at: Instant,
    /// Each is dropped when its time has come.
    first_token: Option<oneshot::Sender<()>>,
    _end: oneshot::Sender<()>,
}

impl Sequence {
    fn length(&self) -> u64 {
        self.leg.prompt + self.generated
    }

    fn unhashed_needed(&self) -> usize {
        self.length().div_ceil(BLOCK_TOKENS) as usize - self.leg.hashes.len()
    }
}

struct Rank {
    cache: Cache,
    running: Vec<Sequence>,
    waiting: VecDeque<Sequence>,
}

pub struct Engine {
    model: Model,
    ranks: Vec<RefCell<Rank>>,
    has_work: Notify,
    /// Prompt tokens: cached and computed.
    pub tokens: Cell<[u64; 2]>,
}

impl Engine {
    pub fn new(model: Model, ranks: u16) -> Self {
        let rank = |_| Rank {
            cache: Cache::new(model.kv_tokens),
            running: Vec::new(),
            waiting: VecDeque::new(),
        };
        Self {
            model,
            ranks: (0..ranks).map(rank).map(RefCell::new).collect(),
            has_work: Notify::new(),
            tokens: Cell::default(),
        }
    }

    /// The results end at the leg's first token and at its last.
    pub fn submit(&self, rank: usize, mut leg: Leg) -> [oneshot::Receiver<()>; 2] {
        let [(first_token, first), (_end, last)] = [oneshot::channel(), oneshot::channel()];
        leg.hashes.retain(|_| self.model.caches_prefixes);
        let sequence = Sequence {
            leg,
            computed: 0,
            generated: 0,
            unhashed: 0,
            ready_at: Instant::now(),
            first_token: Some(first_token),
            _end,
        };
        self.ranks[rank].borrow_mut().waiting.push_back(sequence);
        self.has_work.notify_one();
        [first, last]
    }

    /// How many of a leg's tokens the rank would have to compute.
    pub fn lacks(&self, rank: usize, leg: &Leg) -> u64 {
        let cached = self.ranks[rank].borrow().cache.cached(&leg.hashes);
        leg.prompt.saturating_sub(cached as u64 * BLOCK_TOKENS)
    }

    pub fn gauges(&self) -> Vec<Gauges> {
        let gauges = self.ranks.iter().map(RefCell::borrow).map(|rank| Gauges {
            running: rank.running.len() as u32,
            queued: rank.waiting.len() as u32,
            kv_usage: rank.cache.usage().min(1.0),
            kv_tokens: self.model.kv_tokens as u32,
            caches_prefixes: self.model.caches_prefixes,
        });
        gauges.collect()
    }

    pub async fn run(&self) {
        // Timers round up to a millisecond, so the engine keeps its own time.
        let mut clock = Instant::now();
        loop {
            let ranks = || self.ranks.iter().map(RefCell::borrow_mut);
            let slowest = ranks()
                .map(|mut rank| self.schedule(&mut rank, clock))
                .fold(0.0, f64::max);
            if ranks().all(|rank| rank.running.is_empty()) {
                self.has_work.notified().await;
                clock = Instant::now();
                continue;
            }
            // A step may cost nothing while KV is on the way, and time must still pass.
            clock += Duration::from_secs_f64(self.model.step + slowest).max(SHORTEST_STEP);
            sleep_until(clock).await;
            ranks().for_each(|mut rank| self.emit(&mut rank));
        }
    }

    /// Gives the step's budget to the running sequences and then to waiting ones. Returns the rank's cost.
    fn schedule(&self, rank: &mut Rank, now: Instant) -> f64 {
        let (model, mut budget, mut cost) = (&self.model, self.model.budget, 0.0);
        for index in 0.. {
            if budget == 0 || (index == rank.running.len() && !self.admit(rank, now)) {
                break;
            }
            let sequence = &mut rank.running[index];
            let tokens = (sequence.length() - sequence.computed).min(budget);
            if sequence.ready_at > now {
                continue;
            } else if tokens == 1 {
                cost += model.sequence + model.context * sequence.computed as f64;
            } else {
                cost += tokens as f64
                    * (model.token + model.pair * (sequence.computed + tokens / 2) as f64);
            }
            (sequence.computed, budget) = (sequence.computed + tokens, budget - tokens);
        }
        cost
    }

    fn admit(&self, rank: &mut Rank, now: Instant) -> bool {
        let next = rank
            .waiting
            .front()
            .filter(|_| rank.running.len() < self.model.max_sequences);
        let cached = next.and_then(|next| {
            rank.cache
                .allocate(&next.leg.hashes, next.unhashed_needed())
        });
        let Some((cached, mut sequence)) =
            cached.and_then(|cached| Some((cached, rank.waiting.pop_front()?)))
        else {
            return false;
        };
        // The last token is always computed.
        let (all, cached) = (sequence.length() - 1, cached as u64 * BLOCK_TOKENS);
        (sequence.computed, sequence.ready_at) = (cached.min(all), now);
        sequence.unhashed = sequence.unhashed_needed();
        let missing = all - sequence.computed;
        // A sequence that was preempted has to compute its context itself.
        if std::mem::take(&mut sequence.leg.is_transfer) {
            sequence.ready_at += Duration::from_secs_f64(self.model.transfer * missing as f64);
            sequence.computed = all;
        } else {
            let found = if sequence.leg.is_fetch {
                0
            } else {
                sequence.computed
            };
            self.tokens
                .update(|[hits, computed]| [hits + found, computed + missing]);
        }
        rank.running.push(sequence);
        true
    }

    /// Ends a step. A sequence that finds no block for its next token preempts the latest one.
    fn emit(&self, rank: &mut Rank) {
        let Rank {
            cache,
            running,
            waiting,
        } = rank;
        running.retain_mut(|sequence| {
            if sequence.computed == sequence.length() {
                (sequence.generated, sequence.first_token) = (sequence.generated + 1, None);
            }
            let goes_on = sequence.generated < sequence.leg.output;
            if !goes_on {
                cache.free(&sequence.leg.hashes, sequence.unhashed);
            }
            goes_on
        });
        while let Some(index) = running
            .iter()
            .position(|one| one.unhashed < one.unhashed_needed())
        {
            if cache.allocate(&[], 1).is_some() {
                running[index].unhashed += 1;
            } else if let Some(preempted) = running.pop() {
                cache.free(&preempted.leg.hashes, preempted.unhashed);
                waiting.push_front(preempted);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use futures_util::{FutureExt, StreamExt, stream::FuturesUnordered};
    use serde::Deserialize;

    use super::*;
    use crate::model::Hardware;

    #[derive(Deserialize)]
    struct Script {
        cache_blocks: u64,
        budget: u64,
        max_sequences: usize,
        one_by_one: Vec<(u64, u64)>,
        cached_blocks: Vec<u64>,
        together: Vec<(u64, u64)>,
        output: u64,
        events: String,
    }

    #[tokio::test(start_paused = true)]
    async fn its_hits_and_its_order_of_events_are_those_of_real_vllm() {
        let script: Script = serde_json::from_str(include_str!("script.json")).unwrap();
        let model = Model {
            kv_tokens: script.cache_blocks * BLOCK_TOKENS,
            budget: script.budget,
            max_sequences: script.max_sequences,
            ..Hardware::H100.models()[0]
        };
        let engine = Engine::new(model, 1);
        let send = |(session, blocks): (u64, u64), output| {
            let hashes = (0..blocks)
                .map(|block| block << 8 | (session * block.min(1)))
                .collect();
            engine.submit(
                0,
                Leg {
                    hashes,
                    prompt: blocks * BLOCK_TOKENS,
                    output,
                    is_transfer: false,
                    is_fetch: false,
                },
            )
        };
        let play = async {
            let mut cached = Vec::new();
            for &prompt in &script.one_by_one {
                let (before, [_, end]) = (engine.tokens.get()[0], send(prompt, 1));
                let _ = end.await;
                cached.push((engine.tokens.get()[0] - before) / BLOCK_TOKENS);
            }
            let events = script
                .together
                .iter()
                .zip(0..)
                .flat_map(|(&prompt, index)| {
                    let named = send(prompt, script.output)
                        .into_iter()
                        .zip([b'0' + index, b'a' + index]);
                    named.map(|(event, name)| event.map(move |_| char::from(name)))
                });
            (
                cached,
                events
                    .collect::<FuturesUnordered<_>>()
                    .collect::<String>()
                    .await,
            )
        };
        tokio::select! {
            () = engine.run() => unreachable!(),
            got = play => assert_eq!(got, (script.cached_blocks.clone(), script.events.clone())),
        }
    }
}
