//! Defines slots, and the sets of them that a policy chooses from.

use std::sync::{
    Arc, OnceLock,
    atomic::{AtomicU32, AtomicUsize},
};

use super::hash_ring::HashRing;
use crate::{
    config::{PolicyName, Routing},
    fleet::{Cost, Demand, Load, PrefixCache, Reservation, Worker, WorkerView},
};

/// Keeps weighed loads far from overflowing.
const MIN_WEIGHT: f32 = 1e-4;

/// One DP rank of one worker.
#[derive(Clone)]
pub(crate) struct Slot {
    pub view: Arc<WorkerView>,
    pub rank: u16,
    /// Its worker's weight, divided by the highest in its set.
    pub weight: f32,
    /// The same as `worker().loads[rank]`. Policies read it for every slot, so it is kept at hand.
    pub load: Arc<Load>,
}

impl Slot {
    pub fn new(view: &Arc<WorkerView>, rank: u16) -> Self {
        Self {
            view: view.clone(),
            rank,
            weight: 1.0,
            load: view.worker.loads[usize::from(rank)].clone(),
        }
    }

    pub fn worker(&self) -> &Arc<Worker> {
        &self.view.worker
    }

    /// The value of the rank header that selects this slot.
    pub fn rank_header(&self) -> u16 {
        let (info, moriio) = (&self.view.info, &self.worker().spec.moriio);
        if !info.takes_global_ranks {
            return self.rank;
        }
        let registered = moriio.as_ref().map_or(0, |moriio| moriio.first_rank);
        let first = info.ranks.map_or(registered, |ranks| ranks.first);
        first.saturating_add(self.rank)
    }

    pub fn engine(&self) -> Option<&str> {
        let engines = &self.view.info.engines;
        engines.get(usize::from(self.rank))?.as_deref()
    }

    /// What an amount of load on this slot would be on a slot of full weight.
    #[inline]
    pub fn weigh(&self, load: u64) -> u64 {
        if self.weight < 1.0 {
            (load as f64 / f64::from(self.weight)) as u64
        } else {
            load
        }
    }

    #[inline]
    pub fn weighed_requests(&self) -> u32 {
        self.weigh(self.load.requests().into())
            .try_into()
            .unwrap_or(u32::MAX)
    }

    pub fn reserve(&self, cost: Cost) -> Reservation {
        Reservation::new(self.worker().clone(), self.rank, cost)
    }
}

/// Slots to choose among. They are sorted by rank, so that round robin alternates between workers.
pub(crate) struct SlotSet {
    pub slots: Vec<Slot>,
    /// The number of choices that all shards have made. The next snapshot shares this counter.
    pub turn: Arc<AtomicUsize>,
    /// The share of slots that are busy, as a moving average that `cache_aware` keeps.
    pub busy_share: Arc<AtomicU32>,
    /// Present only if the slots' policy is `consistent_hash`.
    pub ring: Option<Arc<HashRing>>,
    /// The running sum of the slots' weights. It is empty if they are all equal.
    pub weight_sums: Vec<f64>,
    /// Whether any of its workers has several ranks.
    pub has_several_ranks: bool,
    /// Whether any of its slots [needs a transfer](crate::fleet::Capabilities::needs_transfer), and whether all do.
    pub any_needs_transfer: bool,
    pub needs_transfer: bool,
    /// Each slot's hash and index, sorted.
    by_hash: OnceLock<Vec<(u64, usize)>>,
}

impl SlotSet {
    pub fn of<'a>(
        views: impl Iterator<Item = &'a Arc<WorkerView>>,
        previous: Option<&Self>,
    ) -> Self {
        let mut slots = Vec::new();
        for view in views {
            let ranks = (0..view.rank_count()).map(|rank| Slot::new(view, rank));
            slots.extend(ranks.filter(|slot| !view.needs_engines || slot.engine().is_some()));
        }
        slots.sort_by_key(|slot| slot.rank);
        Self::new(slots, previous)
    }

    pub(super) fn new(slots: Vec<Slot>, previous: Option<&Self>) -> Self {
        Self {
            weight_sums: Vec::new(),
            has_several_ranks: slots.iter().any(|slot| slot.rank > 0),
            slots,
            turn: previous.map(|set| set.turn.clone()).unwrap_or_default(),
            busy_share: previous
                .map(|set| set.busy_share.clone())
                .unwrap_or_default(),
            ring: None,
            any_needs_transfer: false,
            needs_transfer: false,
            by_hash: OnceLock::new(),
        }
    }

    pub fn slot(&self, hash: u64) -> Option<&Slot> {
        self.slots_from_hash(hash)
            .next()
            .filter(|slot| slot.load.hash == hash)
    }

    /// The slot whose cache has this id in the prefix index.
    pub fn slot_with_cache(&self, id: u32) -> Option<&Slot> {
        self.slot(PrefixCache::slot_hash_of(id))
            .filter(|slot| slot.load.cache.id() == id)
    }

    /// Whether these decode slots could take a request after `earlier` others like it.
    pub fn has_room_for(&self, demand: &Demand, earlier: u32) -> bool {
        let mut room = 0_u32;
        self.slots.iter().any(|slot| {
            room = room.saturating_add(slot.load.room_for(demand));
            room > earlier
        })
    }

    /// Goes once round the slots in the order of their hashes, from the first that is not below `hash`.
    pub fn slots_from_hash(&self, hash: u64) -> impl Iterator<Item = &Slot> {
        let sorted = self.by_hash.get_or_init(|| {
            let hashes = self.slots.iter().map(|slot| slot.load.hash);
            let mut sorted: Vec<_> = hashes.zip(0..).collect();
            sorted.sort_unstable();
            sorted
        });
        let (before, from) = sorted.split_at(sorted.partition_point(|&(other, _)| other < hash));
        from.iter()
            .chain(before)
            .map(|&(_, index)| &self.slots[index])
    }

    /// Adds the weights, and a hash ring if the policy needs one. The slots must not change after this.
    pub fn prepared(mut self, flags: &Routing, previous: Option<&Self>) -> Self {
        let needs_transfer = |slot: &Slot| slot.view.capabilities.needs_transfer;
        self.any_needs_transfer = self.slots.iter().any(needs_transfer);
        self.needs_transfer = self.any_needs_transfer && self.slots.iter().all(needs_transfer);

        let weights = self.slots.iter().map(|slot| slot.view.weight);
        let highest = weights.fold(0.0, f32::max);
        for slot in &mut self.slots {
            slot.weight = MIN_WEIGHT.max(slot.view.weight / highest);
        }
        if self.slots.iter().any(|slot| slot.weight < 1.0) {
            let sums = self.slots.iter().scan(0.0, |sum, slot| {
                *sum += f64::from(slot.weight);
                Some(*sum)
            });
            self.weight_sums = sums.collect();
        }
        let role = self.slots.first().map(|slot| slot.view.role());
        if role.is_some_and(|role| flags.policy(role) == PolicyName::ConsistentHash) {
            let hashes = self.slots.iter().map(|slot| slot.load.hash).collect();
            let old = previous.and_then(|set| set.ring.as_ref());
            self.ring = Some(HashRing::new(hashes, old));
        }
        self
    }
}
