//! Works out how many more requests a decode slot can run, by its sequences, its KV and its step time.

use std::sync::atomic::{AtomicI64, AtomicU32, Ordering::Relaxed};

use super::{Load, LoadReport};

/// Each higher priority has one part in this many kept for it.
const RESERVED_PART: u32 = 16;
const MAX_RESERVES: u32 = 4;
/// An engine may be given one part in this many more sequences than it runs, so that it never waits for the next.
const SPARE_PART: u32 = 8;

/// What a request needs of a decode slot.
#[derive(Clone, Copy, Default)]
pub(crate) struct Demand {
    pub context: u64,
    /// How many priorities above the request's there are.
    pub higher_priorities: u32,
    /// How many of each slot's legs still wait for prefill.
    pub in_prefill: u32,
    /// What one sequence, and one token of context, take of the time that a step may grow by.
    pub step_shares: Option<[f64; 2]>,
}

#[derive(Default)]
pub(super) struct Limits {
    /// The engine's `--max-num-seqs`, or 0 until it has been seen to reach that.
    sequences: AtomicU32,
    /// The size of its KV cache, or 0 if it does not report that.
    kv_tokens: AtomicU32,
    /// At the last report, the tokens in use less those that known legs would explain. Shared prefixes make it negative.
    unexplained_tokens: AtomicI64,
}

impl Load {
    pub fn max_sequences(&self) -> Option<u32> {
        Some(self.limits.sequences.load(Relaxed)).filter(|&most| most > 0)
    }

    pub fn set_max_sequences(&self, most: Option<u32>) {
        self.limits.sequences.store(most.unwrap_or(0), Relaxed);
    }

    pub(super) fn apply_limits(&self, report: &LoadReport) {
        let (limits, size) = (&self.limits, report.kv_tokens.unwrap_or(0));
        let used = (report.kv_usage * f64::from(size)) as i64;
        limits.kv_tokens.store(size, Relaxed);
        (limits.unexplained_tokens).store(used - self.known_context() as i64, Relaxed);
    }

    /// How many such requests the slot could take now. One without legs takes any, or some would never run.
    pub fn room_for(&self, demand: &Demand) -> u32 {
        let by_all = [
            self.room_in_sequences(demand),
            self.room_in_kv(demand),
            self.room_in_step(demand),
        ];
        let room = by_all.into_iter().flatten().min().unwrap_or(u32::MAX);
        room.max((self.known_legs() == 0).into())
    }

    fn room_in_sequences(&self, demand: &Demand) -> Option<u32> {
        let most = self.max_sequences()?;
        let allowed = match demand.higher_priorities.min(MAX_RESERVES) {
            0 => (most.saturating_add(most.div_ceil(SPARE_PART)))
                .saturating_add(demand.in_prefill.min(most)),
            reserves => most.saturating_sub(reserves * most.div_ceil(RESERVED_PART)),
        };
        Some(allowed.saturating_sub(self.known_legs()))
    }

    /// Whether some of its legs must be waiting for a sequence or for KV.
    pub fn is_overfull(&self) -> bool {
        self.max_sequences()
            .is_some_and(|most| self.known_legs() > most)
            || self.room_in_kv(&Demand::default()) == Some(0)
    }

    /// Whether its KV would run out before its sequences.
    pub fn is_short_of_kv(&self, demand: &Demand) -> bool {
        let sequences = self.room_in_sequences(demand).unwrap_or(u32::MAX);
        self.room_in_kv(demand).is_some_and(|room| room < sequences)
    }

    fn room_in_kv(&self, demand: &Demand) -> Option<u32> {
        // A prompt that can never fit is refused by the engine, and must not make others wait for that.
        let size = Some(self.limits.kv_tokens.load(Relaxed))
            .filter(|&size| u64::from(size) > demand.context)?;
        let allowed = size - demand.higher_priorities.min(MAX_RESERVES) * (size / RESERVED_PART);
        let used = self.limits.unexplained_tokens.load(Relaxed) + self.known_context() as i64;
        let free = u32::try_from(i64::from(allowed) - used.max(0)).unwrap_or(0);
        Some((u64::from(free) / demand.context.max(1)) as u32)
    }

    fn room_in_step(&self, demand: &Demand) -> Option<u32> {
        let [per_sequence, per_token] = demand.step_shares?;
        let taken =
            per_sequence * f64::from(self.known_legs()) + per_token * self.known_context() as f64;
        Some(((1.0 - taken) / (per_sequence + per_token * demand.context as f64)) as u32)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn room_is_the_least_that_sequences_kv_and_the_step_leave() {
        let load = Load::new(1);
        let mut demand = Demand {
            context: 1000,
            ..Demand::default()
        };
        assert_eq!(load.room_for(&demand), u32::MAX);
        load.apply_limits(&LoadReport {
            kv_usage: 0.5,
            kv_tokens: Some(160_000),
            ..LoadReport::default()
        });
        let mut rooms = vec![load.room_for(&demand)];
        demand.higher_priorities = 1;
        rooms.push(load.room_for(&demand));
        load.set_max_sequences(Some(32));
        rooms.push(load.room_for(&demand));
        demand.higher_priorities = 0;
        rooms.push(load.room_for(&demand));
        demand.step_shares = Some([1.0 / 32.0, 0.000_05]);
        rooms.push(load.room_for(&demand));
        demand.context = 100_000;
        rooms.push(load.room_for(&demand));
        demand = Demand {
            context: 200_000,
            ..Demand::default()
        };
        rooms.push(load.room_for(&demand));
        assert_eq!(rooms, [80, 70, 30, 36, 12, 1, 36]);
    }
}
