//! Remembers the workers that have left the fleet, so that the status page can still show them.

use std::{
    collections::{HashSet, VecDeque},
    sync::Arc,
    time::{Duration, SystemTime},
};

use tokio::time::Instant;

use super::{document::GoneWorker, trends::push};
use crate::fleet::{AdminState, Snapshot};

const MAX_REMEMBERED: usize = 256;
const REMEMBER_FOR: Duration = Duration::from_secs(3600);

#[derive(Default)]
pub(crate) struct Departures {
    last: Option<Arc<Snapshot>>,
    /// From the oldest to the latest.
    gone: VecDeque<(Instant, GoneWorker)>,
}

impl Departures {
    pub fn follow(&mut self, snapshot: &Arc<Snapshot>) {
        self.gone.retain(|(at, _)| at.elapsed() < REMEMBER_FOR);
        let last = self.last.replace(snapshot.clone());
        let Some(last) = last.filter(|last| !Arc::ptr_eq(last, snapshot)) else {
            return;
        };
        let views = snapshot.views().iter();
        let present: HashSet<_> = views.map(|view| &view.worker.name).collect();
        self.gone
            .retain(|(_, worker)| !present.contains(&worker.name));
        for view in last.views() {
            let worker = &view.worker;
            if present.contains(&worker.name) {
                continue;
            }
            let gone = GoneWorker {
                name: worker.name.clone(),
                role: worker.spec.role.name().to_owned(),
                model: view.info.model.clone(),
                cause: worker.why_gone().to_owned(),
                at: humantime::format_rfc3339_seconds(SystemTime::now()).to_string(),
                was_expected: view.admin_state != AdminState::Active && worker.cause().is_none(),
            };
            push(&mut self.gone, (Instant::now(), gone), MAX_REMEMBERED);
        }
    }

    pub(super) fn gone(&self) -> impl Iterator<Item = &GoneWorker> {
        self.gone.iter().map(|(_, worker)| worker)
    }
}
