//! Brings the slots' loads up to date with their engines' reports, their warm-ups and their speeds.

use std::collections::HashMap;

use super::{LegCounts, speed, warm_up};
use crate::{
    fleet::{Fleet, LoadReport, Worker},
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
    let decodes = worker.spec.role != Role::Prefill;
    let has_hints = fleet.config().peers.address.is_some();
    let routers = fleet.daemons.separate_routers(has_hints);
    for (rank, load) in worker.loads.iter().enumerate() {
        match reports.get(rank).zip(counts.get(rank)) {
            Some((report, &counts)) => load.apply_report(report, counts, decodes, routers),
            None => load.forget_report(),
        }
    }
    worker.state().reports = reports;
}

pub(crate) fn continue_warm_ups(fleet: &Fleet) {
    for view in fleet.snapshot().views() {
        warm_up::advance(&view.worker, fleet.config().routing.warm_up);
    }
}

/// Compares each worker with those that serve the same model. `usual_pace` is a family's, for a prefill
/// worker that has had too few legs of late.
pub(crate) fn compare_speeds(fleet: &Fleet, usual_pace: impl Fn(u64) -> Option<f64>) {
    let snapshot = fleet.snapshot();
    let views = snapshot.views().iter();
    let paces: Vec<_> = views.map(|view| (view, view.worker.speed.step())).collect();
    let mut by_model = HashMap::<_, Vec<_>>::new();
    for &(view, pace) in &paces {
        by_model.entry(view.family).or_default().extend(pace);
    }
    for paces in by_model.values_mut() {
        paces.sort_by(f64::total_cmp);
    }
    for (view, pace) in paces {
        let slowness = pace.map_or(1.0, |pace| speed::slowness(pace, &by_model[&view.family]));
        let is_prefill = view.role() == Role::Prefill;
        let pace = pace.or_else(|| usual_pace(view.family).filter(|_| is_prefill));
        for load in &view.worker.loads {
            load.set_pace(pace, slowness);
        }
    }
}
