//! Brings the slots' loads up to date with their engines' reports, their warm-ups and their speeds.

use super::{
    counters::{LegCounts, LoadReport},
    speed, warm_up,
};
use crate::{
    fleet::{parts::Fleet, worker::Worker},
    role::Role,
};

/// Records a load report for each rank. `counts` are the worker's leg counts from when the
/// reports were requested. An empty `reports` clears the previous ones.
pub(crate) fn record_load_reports(
    fleet: &Fleet,
    worker: &Worker,
    reports: Vec<LoadReport>,
    counts: &[LegCounts],
) {
    for (rank, load) in worker.loads.iter().enumerate() {
        match reports.get(rank).zip(counts.get(rank)) {
            Some((report, &counts)) => load.apply_report(
                report,
                counts,
                worker.spec.role != Role::Prefill,
                fleet
                    .daemons
                    .separate_routers(fleet.config.peers.address.is_some()),
            ),
            None => load.forget_report(),
        }
    }
    worker.state().reports = reports;
}

pub(crate) fn continue_warm_ups(fleet: &Fleet) {
    for view in fleet.snapshot().views() {
        warm_up::advance(&view.worker, fleet.config.routing.warm_up);
    }
}

pub(crate) fn compare_speeds(fleet: &Fleet) {
    let snapshot = fleet.snapshot();
    let views = snapshot.views().iter();
    let speeds = views.clone().map(|view| (view.family, &view.worker.speed));
    for (view, pace) in views.zip(speed::compare(speeds)) {
        for load in &view.worker.loads {
            load.set_pace(pace);
        }
    }
}
