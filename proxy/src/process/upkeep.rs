//! Runs the control thread's periodic jobs, such as expiring silent workers, collecting the shards'
//! metrics and updating the XDP program's tables.

use std::{rc::Rc, time::Duration};

use tokio::time::sleep;
use tracing::warn;

use super::memory::IdleMemory;
use crate::{
    fleet::{
        compare_speeds, continue_warm_ups,
        health::{abandonment, trial_results},
        registry::{drains, membership},
    },
    kernel::GuardedPorts,
    observe::export::Exporter,
    upstream::connect::spare_sockets,
};

const TICK: Duration = Duration::from_millis(500);
const TICKS_PER_TREND_SAMPLE: u64 = 4;
/// Listing the addresses of a node with hundreds of pods takes milliseconds.
const TICKS_PER_ADDRESS_CHECK: u64 = 10;

pub(crate) async fn run(exporter: Rc<Exporter>, ports: GuardedPorts) {
    let fleet = &exporter.server.fleet;
    let mut last_succeeded = true;
    let mut memory = IdleMemory::default();
    memory.return_if_due(&exporter.server);
    for tick in 1.. {
        sleep(TICK).await;
        spare_sockets::refill();
        memory.return_if_due(&exporter.server);
        abandonment::eject_abandoned(fleet);
        trial_results::judge_trials(fleet);
        drains::follow_drains(fleet);
        membership::expire(fleet);
        continue_warm_ups(fleet);
        let shared = &exporter.server.shared;
        compare_speeds(fleet, |family| {
            shared.planner.router.estimates.of(family).timing.pace()
        });
        shared.scheduler.expire();
        exporter.upkeep();
        exporter.sample_fleet();
        if tick % TICKS_PER_TREND_SAMPLE == 1 {
            exporter.sample_trends();
        }
        if let Some(guard) = &mut exporter.kernel.borrow_mut().guard {
            let snapshot = fleet.snapshot();
            let views = snapshot.views().iter();
            let mut result = guard.count_from(views.filter_map(|view| view.worker.last_address()));
            if tick % TICKS_PER_ADDRESS_CHECK == 0 {
                result = result.and(guard.follow_addresses(&ports));
            }
            if last_succeeded && let Err(error) = &result {
                warn!("cannot update XDP's tables: {error:#}");
            }
            last_succeeded = result.is_ok();
        }
    }
}
