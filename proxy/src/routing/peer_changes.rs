//! Applies other daemons' changes to this router, so that their placements count as its own do.

use std::{num::NonZeroUsize, sync::Arc, time::Duration};

use lru::LruCache;

use super::{
    Router, RoutingChange,
    prefix_index::{Prefixes, RecordedPrompt},
};
use crate::fleet::{Load, SlotsByHash};

/// How many of the peers' latest placements can still be retracted. Each takes at most 4 KiB.
const MAX_RETRACTABLE: NonZeroUsize = NonZeroUsize::new(4096).unwrap();

pub(crate) struct PeerChanges {
    retractable: LruCache<u64, (Arc<Load>, RecordedPrompt)>,
}

impl PeerChanges {
    pub fn new() -> Self {
        Self {
            retractable: LruCache::new(MAX_RETRACTABLE),
        }
    }

    /// A change to a slot that this daemon does not know is ignored.
    pub fn apply(&mut self, change: RoutingChange, router: &Router, slots: &SlotsByHash) {
        match change {
            RoutingChange::Placed {
                id,
                slot,
                new_tokens,
                prefixes,
                tokens,
            } => {
                let Some(slot) = slots.get(slot) else { return };
                let prefixes = Prefixes::from_hashes(&prefixes, tokens.into());
                let recorded = router.record_prefixes(&prefixes, slot, new_tokens.into());
                self.retractable.put(id, (slot.load.clone(), recorded));
            }
            RoutingChange::Retracted { id } => {
                if let Some((load, recorded)) = self.retractable.pop(&id) {
                    router.retract_prefixes(&recorded, &load.cache);
                }
            }
            RoutingChange::Cleared { slot } => {
                if let Some(slot) = slots.get(slot) {
                    slot.load.cache.forget();
                }
            }
            RoutingChange::SessionUsed(used) => {
                // The peer has missed a hint, or has started since. Answering spares the session
                // from waiting for its next request here.
                if let Some(ours) = router.sessions.merge(used, slots) {
                    router.changes.push(|| RoutingChange::SessionUsed(ours));
                }
            }
            RoutingChange::SessionFinished { session } => router.sessions.finish(session),
            RoutingChange::Arrived {
                family,
                tokens,
                repeated,
            } => {
                let part = |(tokens, millis): (u32, u32)| {
                    (tokens.into(), Duration::from_millis(millis.into()))
                };
                let repeated: Vec<_> = repeated.into_iter().map(part).collect();
                router.estimates.with(family, |estimate| {
                    estimate.reuse.note_prompt(tokens.into(), &repeated)
                });
            }
            RoutingChange::Prefilled { slot, sample } => {
                if let Some(slot) = slots.get(slot).filter(|_| !router.fixed.place_at_once) {
                    let work = router.estimates.with(slot.view.family, |estimate| {
                        estimate.timing.work(sample.size)
                    });
                    slot.worker()
                        .speed
                        .record(sample.ahead + work.min(u32::MAX.into()), sample.took);
                    router.estimates.note_prefill(slot, sample);
                }
            }
        }
    }
}
