//! Keeps a new worker from killing a whole pool, for a cause that the proxy cannot see.
//!
//! A worker that joins a working fleet is *on trial* until its first transfer has ended, and has only
//! one partner meanwhile. If that transfer fails and that partner then dies, the new worker is drained.

use std::sync::atomic::Ordering::Relaxed;

use foldhash::HashSet;

use crate::fleet::{WorkerView, worker::Trial};

const BLAMED: &str = "its first transfer was followed by its partner's death, so it was drained: \
    compare its flags with its peers', and then restart or undrain it";

pub(crate) fn mark(views: &mut [WorkerView]) {
    let is_proven = |view: &&WorkerView| view.serving && view.worker.is_proven.load(Relaxed);
    let proven = views.iter().filter(is_proven);
    let covered: HashSet<_> = proven.map(WorkerView::job).collect();
    for view in views {
        // A worker that has no stand-in is better than none.
        let has_stand_in = covered.contains(&view.job());
        let mut state = view.worker.state();
        state.trial = match state.trial {
            Trial::Undecided if !view.health.passes_probes() => Trial::Undecided,
            Trial::Undecided if has_stand_in => Trial::Pending,
            Trial::Undecided => Trial::Over,
            Trial::Blamed if !view.is_draining() => Trial::Over,
            other => other,
        };
        match state.trial {
            Trial::Pending => view.is_on_trial = true,
            Trial::Failed { .. } => view.serving &= !has_stand_in,
            Trial::Blamed => view.warnings.push(BLAMED.to_owned()),
            Trial::Undecided | Trial::Over => {}
        }
    }
}
