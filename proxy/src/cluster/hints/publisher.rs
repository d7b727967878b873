//! Turns the shards' changes into batches, each of which is encoded once for all peers.
//!
//! A batch holds whatever has queued up since the last one. So a hint leaves at once when traffic
//! is light, and many share a message when it is heavy.

use std::{future::pending, sync::Arc, time::Duration};

use tokio::{
    sync::{Notify, mpsc},
    task::yield_now,
    time::{MissedTickBehavior, interval},
};

use super::{
    format::{self, Hint},
    state::{HintState, REPEAT_EVERY},
};
use crate::{fleet::Load, routing::RoutingChange};

/// The most that is taken from each queue at a time, so that connections get their turn.
const MAX_TAKEN: usize = 1024;
/// A slow peer may have missed an edit.
const REPEAT_SETTINGS_EVERY: Duration = Duration::from_secs(10);

pub(crate) async fn run(
    state: &HintState,
    mut changes: mpsc::Receiver<RoutingChange>,
    mut loads: mpsc::UnboundedReceiver<Arc<Load>>,
) {
    let fleet = &state.fleet;
    let [mut repeat, mut repeat_settings] = [REPEAT_EVERY, REPEAT_SETTINGS_EVERY].map(interval);
    repeat.set_missed_tick_behavior(MissedTickBehavior::Delay);
    repeat_settings.set_missed_tick_behavior(MissedTickBehavior::Delay);
    let mut own_edits = fleet.settings.own_edits.subscribe();
    let settings = || {
        let edits = fleet.settings.edits_to_repeat(&fleet.registry);
        edits.into_iter().map(Hint::Setting).collect()
    };
    let mut published = 0;
    let scheduler = &state.shared.scheduler;
    let (tenants, queue) = (&scheduler.tenants, &scheduler.slots.queue);
    loop {
        let mut hints = tokio::select! {
            Some(change) = changes.recv() => vec![Hint::Routing(change)],
            Some(load) = loads.recv() => vec![changed_load(&load)],
            _ = repeat.tick() => all_loads(state),
            Ok(()) = own_edits.changed() => settings(),
            _ = repeat_settings.tick() => settings(),
            () = notified(tenants.as_ref().map(|tenants| &*tenants.changed)) => {
                let reports = tenants.iter().flat_map(|tenants| tenants.report(true));
                reports.map(Hint::Tenant).collect()
            }
            () = queue.changed.notified() => Vec::new(),
        };
        // A shard reserves a slot just after choosing it. Yielding lets both share a batch.
        yield_now().await;
        // Lanes are read before the loads and sent after them. A peer that learns that a request has
        // left the queue then knows of its load too, and does not fill the same room.
        let lanes = queue.report(true);
        let queued = std::iter::from_fn(|| changes.try_recv().ok());
        hints.extend(queued.take(MAX_TAKEN).map(Hint::Routing));
        let queued = std::iter::from_fn(|| loads.try_recv().ok());
        hints.extend(queued.take(MAX_TAKEN).map(|load| changed_load(&load)));
        hints.extend(lanes.into_iter().map(Hint::Lane));
        for batch in format::encode(hints) {
            let before = published;
            published += batch.hints;
            // This fails only while no peer is connected.
            let _ = state.batches.send((before, batch));
        }
    }
}

async fn notified(changed: Option<&Notify>) {
    match changed {
        Some(changed) => changed.notified().await,
        None => pending().await,
    }
}

/// One hint for each slot, tenant and lane in which this process has a request.
pub(super) fn all_loads(state: &HintState) -> Vec<Hint> {
    let scheduler = &state.shared.scheduler;
    let (tenants, queue) = (&scheduler.tenants, &scheduler.slots.queue);
    let slots = state.slots();
    let busy = slots.iter().filter(|slot| slot.load.legs() > 0);
    let tenants = tenants.iter().flat_map(|tenants| tenants.report(false));
    let lanes = queue.report(false).into_iter();
    busy.map(|slot| describe(&slot.load))
        .chain(tenants.map(Hint::Tenant))
        .chain(lanes.map(Hint::Lane))
        .collect()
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
        backlog: load.own_backlog().try_into().unwrap_or(u32::MAX),
    }
}
