//! Adds a leg's work to its slot for as long as the leg is open. Dropping the reservation removes
//! the work, so no way of ending a request can leave it behind.

use std::sync::{Arc, atomic::Ordering::Relaxed};

use super::counters::{CONTEXT_PER_UNIT, WORK_PER_LEG};
use crate::fleet::{Load, Worker};

/// What a leg adds to its slot's work.
#[derive(Clone, Copy, Default)]
pub(crate) struct Cost {
    /// Tokens that the slot must prefill before the first output.
    pub uncached: u64,
    /// Tokens that the slot holds while it decodes.
    pub context: u64,
    /// The work that their context adds to the uncached tokens.
    pub attention: u64,
}

pub(crate) struct Reservation {
    pub worker: Arc<Worker>,
    rank: u16,
    /// Work that ends with the first output.
    prefill_work: u64,
    uncached: u64,
    /// Work that ends with the leg.
    decode_work: u64,
}

impl Reservation {
    pub fn new(worker: Arc<Worker>, rank: u16, cost: Cost) -> Self {
        let reservation = Self {
            worker,
            rank,
            prefill_work: cost.uncached + cost.attention,
            uncached: cost.uncached,
            decode_work: WORK_PER_LEG + cost.context / CONTEXT_PER_UNIT,
        };
        let load = reservation.load();
        load.begin_leg(reservation.prefill_work + reservation.decode_work);
        if cost.uncached > 0 {
            load.own_backlog.fetch_add(cost.uncached, Relaxed);
        }
        reservation.note_change();
        reservation
    }

    pub fn work(&self) -> u64 {
        self.prefill_work + self.decode_work
    }

    fn load(&self) -> &Arc<Load> {
        &self.worker.loads[usize::from(self.rank)]
    }

    fn note_change(&self) {
        if let Some(changes) = self.worker.load_changes.get()
            && self.load().mark_changed()
        {
            let _ = changes.send(self.load().clone());
        }
    }

    /// Call this at the leg's first output, which shows that its prompt has been computed.
    pub fn prefilled(&mut self) {
        let work = std::mem::take(&mut self.prefill_work);
        if work > 0 {
            self.load().remove_work(work);
            self.load().own_backlog.fetch_sub(self.uncached, Relaxed);
            self.note_change();
        }
    }

    /// Adds generated tokens to the leg's context. This changes the work slowly, so peers learn of
    /// it only when the loads are next repeated.
    pub fn grow(&mut self, tokens: u64) {
        self.decode_work += tokens / CONTEXT_PER_UNIT;
        self.load().add_work(tokens / CONTEXT_PER_UNIT);
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        let load = self.load();
        load.end_leg(self.prefill_work + self.decode_work);
        if self.prefill_work > 0 {
            load.own_backlog.fetch_sub(self.uncached, Relaxed);
        }
        self.note_change();
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::fleet::{
        load::counters::{LoadReport, PeerLoad},
        worker::{spec::WorkerSpec, state::Origin},
    };

    fn worker() -> Arc<Worker> {
        let spec = WorkerSpec::for_test("10.0.0.1:8100", 1, 1, 0);
        Arc::new(Worker::new(spec, Origin::Flag, None))
    }

    fn reserve(worker: &Arc<Worker>, uncached: u64, context: u64) -> Reservation {
        Reservation::new(
            worker.clone(),
            0,
            Cost {
                uncached,
                context,
                attention: 0,
            },
        )
    }

    fn report(requests: u32, kv_usage: f64) -> LoadReport {
        LoadReport {
            requests,
            kv_usage,
            kv_tokens: Some(160_000),
            ..LoadReport::default()
        }
    }

    #[test]
    fn a_leg_weighs_its_prompt_until_its_first_output_and_then_its_growing_context() {
        let worker = worker();
        let mut leg = reserve(&worker, 1000, 1600);
        let load = &worker.loads[0];
        let figures = || [load.work(), load.backlog(), load.known_context()];
        assert_eq!(figures(), [1164, 1000, 1600]);
        leg.prefilled();
        leg.grow(320);
        assert_eq!(figures(), [184, 0, 1920]);
        drop(leg);
        assert_eq!((worker.loads[0].work(), worker.loads[0].legs()), (0, 0));
    }

    #[test]
    fn a_report_adds_only_what_our_own_legs_cannot_explain() {
        let worker = worker();
        let (load, leg) = (&worker.loads[0], || reserve(&worker, 960, 0));
        let before = leg();
        let counts = load.leg_counts();
        drop((before, leg()));
        let work = |requests, kv_usage, decodes| {
            load.apply_report(&report(requests, kv_usage), counts, decodes, 1);
            load.work()
        };
        assert_eq!(work(2, 0.5, false), 0);
        assert_eq!(work(5, 0.5, false), 3 * 1024);
        assert_eq!(work(2, 0.5, true), 5000);
        assert_eq!(work(2, 1.0, false), 32 * 1024);
    }

    #[test]
    fn a_report_does_not_count_a_peers_legs_again() {
        let load = worker().loads[0].clone();
        let mut peer = PeerLoad::new(load.clone());
        peer.set(2000, 2, 0);
        let counts = load.leg_counts();
        // The engine may report a leg that began after it was asked, or one that has ended since.
        peer.set(3000, 3, 0);
        peer.set(1000, 1, 0);
        let totals = |requests, decodes| {
            load.apply_report(&report(requests, 0.5), counts, decodes, 1);
            (load.work(), load.requests())
        };
        assert_eq!(totals(5, false), (1000 + 2 * 1024, 3));
        assert_eq!(totals(3, true), (5000, 1));
        assert_eq!(totals(3, false), (1000, 1));
        drop(peer);
        assert_eq!((load.work(), load.requests()), (0, 0));
    }
}
