//! Turns the shards' changes into batches, each of which is encoded once for all peers.
//!
//! A batch holds whatever has queued up since the last one. So a hint leaves at once when traffic
//! is light, and many share a message when it is heavy.

use std::{sync::Arc, time::Duration};

use tokio::{
    sync::mpsc,
    task::yield_now,
    time::{MissedTickBehavior, interval},
};

use super::{
    format::{self, Hint},
    state::{REPEAT_EVERY, State},
};
use crate::{fleet::Load, policy::Change};

/// The most that is taken from each queue at a time, so that connections get their turn.
const MAX_TAKEN: usize = 1024;
/// A slow peer may have missed an edit.
const REPEAT_SETTINGS_EVERY: Duration = Duration::from_secs(10);

pub(super) async fn run(
    state: &State,
    mut changes: mpsc::Receiver<Change>,
    mut loads: mpsc::UnboundedReceiver<Arc<Load>>,
) {
    let (mut repeat, mut published) = (interval(REPEAT_EVERY), 0);
    repeat.set_missed_tick_behavior(MissedTickBehavior::Delay);
    let (mut own_edits, mut repeat_settings) = (
        state.fleet.own_edits.subscribe(),
        interval(REPEAT_SETTINGS_EVERY),
    );
    repeat_settings.set_missed_tick_behavior(MissedTickBehavior::Delay);
    let settings = || {
        state
            .fleet
            .edits_to_repeat()
            .into_iter()
            .map(Hint::Setting)
            .collect()
    };
    loop {
        let mut hints = tokio::select! {
            Some(change) = changes.recv() => vec![Hint::Routing(change)],
            Some(load) = loads.recv() => vec![changed_load(&load)],
            _ = repeat.tick() => all_loads(state),
            Ok(()) = own_edits.changed() => settings(),
            _ = repeat_settings.tick() => settings(),
        };
        // A shard reserves a slot just after choosing it. Yielding lets both share a batch.
        yield_now().await;
        let queued = std::iter::from_fn(|| changes.try_recv().ok());
        hints.extend(queued.take(MAX_TAKEN).map(Hint::Routing));
        let queued = std::iter::from_fn(|| loads.try_recv().ok());
        hints.extend(queued.take(MAX_TAKEN).map(|load| changed_load(&load)));
        for batch in format::encode(hints) {
            let before = published;
            published += batch.hints;
            // This fails only while no peer is connected.
            let _ = state.batches.send((before, batch));
        }
    }
}

/// One hint for each slot on which this process has a leg.
pub(super) fn all_loads(state: &State) -> Vec<Hint> {
    let slots = state.slots();
    let busy = slots.iter().filter(|slot| slot.load.legs() > 0);
    busy.map(|slot| describe(&slot.load)).collect()
}

fn changed_load(load: &Load) -> Hint {
    load.clear_changed();
    describe(load)
}

fn describe(load: &Load) -> Hint {
    Hint::Load {
        slot: load.hash,
        work: load.own_work().try_into().unwrap_or(u32::MAX),
        legs: load.legs().try_into().unwrap_or(u16::MAX),
    }
}
