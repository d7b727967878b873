//! Says whether a MoRI-IO worker still has the notify ports that it had when a leg was planned.

use std::sync::Arc;

use crate::fleet::{Fleet, HealthStatus, Worker, WorkerView};

/// Whether a notify message would reach this worker, and no other, if sent now.
pub(crate) fn can_notify(fleet: &Fleet, worker: &Worker) -> bool {
    at_notify_ports_of(fleet, worker).is_some_and(|view| {
        // Without heartbeats, a worker could restart in another role unnoticed.
        let state = view.worker.state();
        let may_have_restarted =
            !fleet.registry.receives_heartbeats() && state.last_outage > Some(state.last_heard);
        view.notifiable && !may_have_restarted
    })
}

/// Whether the worker has registered anew, and is not yet known to take notify messages.
pub(crate) fn is_being_readmitted(fleet: &Fleet, worker: &Worker) -> bool {
    at_notify_ports_of(fleet, worker)
        .is_some_and(|view| view.health == HealthStatus::Starting && !view.notifiable)
}

/// The worker may have registered anew since its leg was planned, as after a gap in its
/// heartbeats, and still hold that leg's blocks.
fn at_notify_ports_of(fleet: &Fleet, worker: &Worker) -> Option<Arc<WorkerView>> {
    let is_it = |view: &&Arc<WorkerView>| {
        view.worker.id == worker.id || view.worker.spec.is_notified_like(&worker.spec)
    };
    fleet.snapshot().views().iter().find(is_it).cloned()
}
