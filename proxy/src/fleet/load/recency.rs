//! Models a slot's prefix cache as the LRU cache that it is: how many tokens were last used when.
//!
//! A prefix is evicted once a whole cache of other tokens has been used since. Counting only new tokens
//! would miss that, because sessions that return push each other's prefixes down too.

use std::{collections::VecDeque, time::Duration};

use serde::{Deserialize, Serialize};
use smallvec::SmallVec;
use tokio::time::Instant;

const MAX_PERIODS: usize = 256;
/// Short prompts share a period, so that this many periods cover a cache.
const PERIODS_PER_CACHE: u64 = 64;

/// A prompt that is placed on the slot. Times are readings of the cache's clock.
#[derive(Clone, Default)]
pub(crate) struct CacheUse {
    pub clock: i64,
    pub tokens: u64,
    /// The parts that the slot was given before, each with the time of its last use.
    pub repeated: SmallVec<[(i64, u64); 4]>,
}

/// What was placed on a slot within a short time.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub(crate) struct Usage {
    /// The tokens that have not been used again since.
    pub remaining: u64,
    pub placed: u64,
    /// The prompts of which the slot had the greater part.
    pub follow_ups: u32,
    /// The tokens that these prompts evicted, and for how long those had been unused.
    pub evicted: u64,
    pub evicted_idle_ms: u32,
}

struct Period {
    /// The cache's clock, and the time, at its last prompt.
    clock: i64,
    ended: Instant,
    usage: Usage,
}

/// Each is how far the cache's clock has advanced since a period, its age in milliseconds, and its usage.
pub(crate) type PeriodRecords = Vec<(u32, u32, Usage)>;

/// The periods run from the oldest to the latest.
#[derive(Default)]
pub(crate) struct Recency(VecDeque<Period>);

impl Recency {
    fn index_at(&self, clock: i64) -> usize {
        self.0.partition_point(|period| period.clock < clock)
    }

    pub fn add(&mut self, used: &CacheUse, capacity: u64, now: Instant) {
        let (evicted_through, mut hits) = (self.evicted_through(capacity), 0);
        for &(clock, tokens) in &used.repeated {
            let index = self.index_at(clock);
            if let Some(period) = self.0.get_mut(index) {
                period.usage.remaining = period.usage.remaining.saturating_sub(tokens);
                hits += if clock > evicted_through { tokens } else { 0 };
            }
        }
        let (mut evicted, mut token_ms) = (0, 0.0);
        let kept = capacity.saturating_sub(used.tokens);
        for (tokens, idle) in self.between(kept, capacity.saturating_sub(hits), now) {
            evicted += tokens;
            token_ms += tokens as f64 * idle.as_secs_f64() * 1e3;
        }
        let usage = self.latest(used, capacity, now);
        usage.remaining += used.tokens;
        usage.placed += used.tokens;
        usage.follow_ups += u32::from(hits > used.tokens / 2);
        token_ms += usage.evicted as f64 * f64::from(usage.evicted_idle_ms);
        usage.evicted += evicted;
        usage.evicted_idle_ms = (token_ms / usage.evicted as f64) as u32;
    }

    /// The period that a prompt belongs to.
    fn latest(&mut self, used: &CacheUse, capacity: u64, now: Instant) -> &mut Usage {
        let joined = self.0.pop_back_if(|last| {
            last.clock >= used.clock
                || last.usage.placed + used.tokens <= capacity / PERIODS_PER_CACHE
        });
        if self.0.len() >= MAX_PERIODS
            && let Some(oldest) = self.0.pop_front()
        {
            self.0[0].usage.remaining += oldest.usage.remaining;
        }
        let period = Period {
            clock: used.clock,
            ended: now,
            usage: joined.map(|last| last.usage).unwrap_or_default(),
        };
        &mut self.0.push_back_mut(period).usage
    }

    /// Undoes [`Self::add`]. The cache's clock has been wound back to `clock`.
    pub fn retract(&mut self, used: &CacheUse, clock: i64) {
        let index = self.index_at(used.clock.min(self.0.back().map_or(0, |last| last.clock)));
        if let Some(Period { usage, .. }) = self.0.get_mut(index) {
            usage.remaining = usage.remaining.saturating_sub(used.tokens);
            usage.placed = usage.placed.saturating_sub(used.tokens);
            usage.evicted = usage.evicted.saturating_sub(used.tokens);
        }
        for &(clock, tokens) in &used.repeated {
            let index = self.index_at(clock);
            if let Some(period) = self.0.get_mut(index) {
                period.usage.remaining += tokens;
            }
        }
        let later = self.0.iter_mut().rev();
        later
            .take_while(|period| period.clock > clock)
            .for_each(|period| period.clock = clock);
    }

    /// What was last used at this reading of the clock or before is mostly gone.
    pub fn evicted_through(&self, capacity: u64) -> i64 {
        let mut newer = 0;
        let gone = self.0.iter().rev().find(|period| {
            newer += period.usage.remaining;
            newer - period.usage.remaining / 2 > capacity
        });
        gone.map_or(i64::MIN, |period| period.clock)
    }

    /// The tokens that have from `least` to `most` later ones above them, and how long each part has been unused.
    pub fn between(
        &self,
        least: u64,
        most: u64,
        now: Instant,
    ) -> impl Iterator<Item = (u64, Duration)> {
        let spans = self.0.iter().rev().scan(0, move |depth, period| {
            let start = *depth;
            *depth += period.usage.remaining;
            (start < most).then_some((most.min(*depth).saturating_sub(start.max(least)), period))
        });
        spans
            .filter(|&(tokens, _)| tokens > 0)
            .map(move |(tokens, period)| (tokens, now - period.ended))
    }

    /// How long ago the cache's clock had this reading.
    pub fn idle_since(&self, clock: i64, now: Instant) -> Option<Duration> {
        Some(now - self.0.get(self.index_at(clock))?.ended)
    }

    /// Each period's usage and age, from the latest.
    pub fn usage(&self, now: Instant) -> impl Iterator<Item = (Usage, Duration)> {
        let periods = self.0.iter().rev();
        periods.map(move |period| (period.usage, now - period.ended))
    }

    /// The latest `count` periods, from the latest.
    pub fn to_record(&self, count: usize, clock: i64, now: Instant) -> PeriodRecords {
        let record = |period: &Period| {
            let tokens = (clock - period.clock).try_into().ok()?;
            let millis = (now - period.ended).as_millis().try_into().ok()?;
            Some((tokens, millis, period.usage))
        };
        self.0.iter().rev().take(count).map_while(record).collect()
    }

    /// Puts a predecessor's periods before any that this process has.
    pub fn add_record(&mut self, records: PeriodRecords, clock: i64, now: Instant) {
        for (tokens, millis, usage) in records.into_iter().take(MAX_PERIODS - self.0.len()) {
            let next = self.0.front().map_or(clock, |next| next.clock);
            let age = Duration::from_millis(millis.into());
            self.0.push_front(Period {
                clock: next.min(clock - i64::from(tokens)),
                ended: now.checked_sub(age).unwrap_or(now),
                usage,
            });
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const CAPACITY: u64 = 1000;

    fn prompt(clock: i64, tokens: u64, repeated: &[(i64, u64)]) -> CacheUse {
        CacheUse {
            clock,
            tokens,
            repeated: repeated.into(),
        }
    }

    #[test]
    fn a_session_that_returns_pushes_out_one_that_does_not() {
        let (mut cache, start) = (Recency::default(), Instant::now());
        let after = |seconds| start + Duration::from_secs(seconds);
        cache.add(&prompt(600, 600, &[]), CAPACITY, after(0));
        cache.add(&prompt(900, 300, &[]), CAPACITY, after(1));
        cache.add(&prompt(950, 650, &[(600, 600)]), CAPACITY, after(2));
        assert_eq!(cache.evicted_through(CAPACITY), i64::MIN);

        // Only 350 new tokens have followed the second prompt, and yet it is the one to go.
        let last = prompt(1250, 300, &[]);
        cache.add(&last, CAPACITY, after(5));
        assert_eq!(cache.evicted_through(CAPACITY), 900);
        let (latest, _) = cache.usage(after(5)).next().unwrap();
        assert_eq!((latest.evicted, latest.evicted_idle_ms), (250, 4000));

        cache.retract(&last, 950);
        assert_eq!(cache.evicted_through(CAPACITY), i64::MIN);
    }

    #[test]
    fn periods_are_bounded_and_survive_a_takeover() {
        let (mut old, mut new, now) = (Recency::default(), Recency::default(), Instant::now());
        for count in 1..=1000 {
            old.add(&prompt(100 * count, 100, &[]), CAPACITY, now);
        }
        assert_eq!(
            (old.0.len(), old.evicted_through(CAPACITY)),
            (MAX_PERIODS, 99_000)
        );
        new.add_record(old.to_record(50, 100_000, now), 0, now);
        assert_eq!(new.evicted_through(CAPACITY), -1000);
    }
}
