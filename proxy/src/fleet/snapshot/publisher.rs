//! Gets changes to the fleet into the snapshot, which only the control thread builds.
//!
//! A snapshot takes time in proportion to the fleet, and a fleet that starts makes several changes
//! for each worker. So changes are gathered, and each snapshot holds all that came since the last.

use std::{
    collections::{HashMap, HashSet},
    sync::{Arc, Mutex},
    time::Duration,
};

use arc_swap::ArcSwap;
use tokio::{sync::Notify, time::Instant};
use tracing::{info, warn};

use super::describe::describe_all;
use crate::{
    config::Config,
    fleet::{
        Fleet, PendingChanges, Snapshot, load::warm_up, pairing::GroupMemory, registry::membership,
    },
    util::lock,
};

/// After this long, requests are routed by the old snapshot rather than kept waiting.
const REQUEST_WAIT_LIMIT: Duration = Duration::from_millis(250);
/// The pause after a snapshot is this many times as long as building it took.
const PAUSE_FACTOR: u32 = 9;
const LONGEST_PAUSE: Duration = Duration::from_secs(1);

pub(crate) struct Snapshots {
    pub(in crate::fleet) current: ArcSwap<Snapshot>,
    pub pending: Arc<PendingChanges>,
    /// What each snapshot leaves for the next to know about the groups.
    pub groups: Mutex<GroupMemory>,
    /// Notified after each new snapshot.
    pub changed: Notify,
}

impl Snapshots {
    pub fn new(config: &Arc<Config>, pending: Arc<PendingChanges>) -> Self {
        let current = ArcSwap::from_pointee(Snapshot::build(|_| Vec::new(), config, None));
        Self {
            current,
            pending,
            groups: Mutex::default(),
            changed: Notify::new(),
        }
    }

    /// Waits until the snapshot holds every change that any thread has made so far.
    pub async fn until_all_published(&self) {
        self.pending.until_all_published().await;
    }

    /// Waits until the snapshot holds every change that a shard has made, but no longer than
    /// [`REQUEST_WAIT_LIMIT`]. With no change pending, this is one atomic load.
    pub async fn until_published(&self) {
        if self.pending.is_pending() {
            // Boxed, so that every request's future need not have room for the wait.
            Box::pin(self.pending.until_published(REQUEST_WAIT_LIMIT)).await;
        }
    }
}

/// Runs on the control thread for as long as the process lives.
pub(crate) async fn publish_snapshots(fleet: Arc<Fleet>) {
    let pending = &fleet.snapshots.pending;
    let mut not_before = Instant::now();
    loop {
        let earliest = not_before;
        let publish = || {
            let began = Instant::now();
            // A worker that an operator has just removed goes at once if it is idle.
            membership::expire(&fleet);
            rebuild(&fleet);
            not_before = Instant::now() + LONGEST_PAUSE.min(began.elapsed() * PAUSE_FACTOR);
        };
        pending.publish_next(earliest, publish).await;
        // Shards could keep this loop busy, and probes and heartbeats share its thread.
        tokio::task::yield_now().await;
    }
}

pub(crate) fn rebuild(fleet: &Fleet) {
    let mut table = lock(&fleet.registry.table);
    let workers: Vec<_> = table.workers.values().cloned().collect();
    let admissions = std::mem::take(&mut table.admissions);
    drop(table);
    let previous = fleet.snapshots.current.load_full();
    let describe = |exclude_ejected| describe_all(fleet, &workers, exclude_ejected);
    let fresh = Arc::new(Snapshot::build(describe, &fleet.config(), Some(&previous)));
    warm_up::begin(&previous, &fresh, fleet.config().routing.warm_up);
    fleet.snapshots.current.store(fresh.clone());
    fleet.snapshots.changed.notify_one();

    admissions.iter().for_each(|line| info!("{line}"));
    let known: HashSet<_> = warnings(&previous).collect();
    for (name, warning) in warnings(&fresh).filter(|warning| !known.contains(warning)) {
        warn!("worker {name}: {warning}");
    }
    let known = previous.all_models.unpaired().iter();
    let known: HashMap<_, _> = known
        .map(|(view, obstacle)| (view.worker.id, obstacle))
        .collect();
    for (view, obstacle) in fresh.all_models.unpaired() {
        let (worker, role) = (&view.worker, view.role());
        if known.get(&worker.id) != Some(&obstacle) {
            warn!("{role} worker {} has no partner: {obstacle}", worker.name);
        }
    }
}

fn warnings(snapshot: &Snapshot) -> impl Iterator<Item = (&String, &String)> {
    let views = snapshot.views().iter();
    views.flat_map(|view| view.warnings.iter().map(|text| (&view.worker.name, text)))
}

#[cfg(test)]
mod tests {
    use std::thread;

    use futures_util::FutureExt;

    use super::*;
    use crate::fleet::worker::state::AdminState;

    #[tokio::test]
    async fn a_change_from_another_thread_shows_once_the_control_thread_has_published_it() {
        let fleet = Arc::new(Fleet::example("", 2, 1));
        let serving = || fleet.snapshot().all_models.serving.slots.len();
        let idle_wait = || assert!(fleet.snapshots.until_published().now_or_never().is_some());
        assert_eq!(allocation_counter::measure(idle_wait).count_total, 0);

        let registry = &fleet.registry;
        let drain = || registry.set_admin_state("10.0.0.1:8000", AdminState::Drained);
        thread::scope(|scope| scope.spawn(drain).join().unwrap()).unwrap();
        // Nothing publishes yet, so only the limit can end this wait.
        fleet.snapshots.until_published().await;
        assert_eq!(serving(), 2);

        tokio::spawn(publish_snapshots(fleet.clone()));
        let pending = &fleet.snapshots.pending;
        assert!(pending.until_published(Duration::from_secs(60)).await);
        assert_eq!(serving(), 1);
    }
}
