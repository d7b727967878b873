//! Remembers the workers that have left the fleet, so that the status page can still show them.

use std::{
    collections::{HashMap, VecDeque},
    sync::Arc,
    time::{Duration, SystemTime},
};

use tokio::time::Instant;

use super::{condition::is_set_aside, document::GoneWorker, trends::push};
use crate::fleet::{AdminState, Origin, Snapshot, WorkerView};

const MAX_REMEMBERED: usize = 256;
const REMEMBER_FOR: Duration = Duration::from_secs(3600);

#[derive(Default)]
pub(crate) struct Departures {
    last: Option<Arc<Snapshot>>,
    /// The workers of `last`, by name.
    present: HashMap<String, Present>,
    /// From the oldest to the latest.
    gone: VecDeque<(Instant, GoneWorker)>,
}

struct Present {
    /// It joined while another was missed, and will take that one's place once it serves.
    is_new: bool,
    may_leave: bool,
}

impl Departures {
    pub fn follow(&mut self, snapshot: &Arc<Snapshot>) {
        self.gone.retain(|(at, _)| at.elapsed() < REMEMBER_FOR);
        let last = self.last.replace(snapshot.clone());
        if last
            .as_ref()
            .is_some_and(|last| Arc::ptr_eq(last, snapshot))
        {
            return;
        }
        let mut before = std::mem::take(&mut self.present);
        for view in snapshot.views() {
            let known = before.remove_entry(&view.worker.name);
            let (name, mut present) = known.unwrap_or_else(|| self.join(view));
            // A deleted pod stops answering before it has left.
            let is_leaving = view.admin_state == AdminState::Leaving;
            present.may_leave = is_set_aside(view) || (present.may_leave && is_leaving);
            self.present.insert(name, present);
        }
        for view in last.iter().flat_map(|last| last.views()) {
            if let Some(present) = before.get(&view.worker.name) {
                self.leave(view, present.may_leave);
            }
        }
        for view in snapshot.views().iter().filter(|view| view.serving) {
            let present = self.present.get_mut(&view.worker.name);
            if present.is_some_and(|present| std::mem::take(&mut present.is_new)) {
                self.replace_one_with(view);
            }
        }
    }

    fn join(&mut self, view: &WorkerView) -> (String, Present) {
        let name = &view.worker.name;
        let is_itself = |gone: &GoneWorker| gone.name == *name;
        let missed = || self.gone().filter(|gone| gone.is_missed());
        let is_new = missed().next().is_some() && !missed().any(is_itself);
        self.gone.retain(|(_, gone)| !is_itself(gone));
        let present = Present {
            is_new,
            may_leave: false,
        };
        (name.clone(), present)
    }

    fn leave(&mut self, view: &WorkerView, may_leave: bool) {
        let worker = &view.worker;
        // An idle worker that is removed may be gone before any snapshot that was seen here says so.
        let was_removed = worker.state().admin_state == AdminState::Leaving
            && (worker.origin != Origin::Pod || view.health.passes_probes());
        let gone = GoneWorker {
            name: worker.name.clone(),
            role: worker.spec.role.name().to_owned(),
            model: view.info.model.clone(),
            cause: worker.why_gone().to_owned(),
            at: humantime::format_rfc3339_seconds(SystemTime::now()).to_string(),
            was_expected: may_leave || was_removed || worker.is_named_by_header(),
            is_replaced: false,
        };
        push(&mut self.gone, (Instant::now(), gone), MAX_REMEMBERED);
    }

    fn replace_one_with(&mut self, view: &WorkerView) {
        let had_its_job = |gone: &GoneWorker| {
            gone.role == view.role().name()
                && (gone.model.is_none() || gone.model == view.info.model)
        };
        let mut all = self.gone.iter_mut().map(|(_, gone)| gone);
        if let Some(gone) = all.find(|gone| gone.is_missed() && had_its_job(gone)) {
            gone.is_replaced = true;
        }
    }

    pub(super) fn gone(&self) -> impl Iterator<Item = &GoneWorker> {
        self.gone.iter().map(|(_, worker)| worker)
    }
}
