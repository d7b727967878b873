//! Keeps a new worker from killing a whole pool, for a cause that the proxy cannot see.
//!
//! A worker that joins a working fleet is *on trial* until its first transfer has ended, and has only
//! one partner meanwhile. If that transfer fails and that partner then dies, the new worker is drained.

use std::sync::atomic::Ordering::Relaxed;

use foldhash::HashSet;

use super::{AdminState, Member, worker_state::Trial};

const BLAMED: &str = "its first transfer was followed by its partner's death, so it was drained: \
    compare its flags with its peers', and then restart or undrain it";

pub(super) fn mark(members: &mut [Member]) {
    let job = |member: &Member| (member.worker.spec.role, member.family);
    let is_proven = |member: &&Member| member.serving && member.worker.is_proven.load(Relaxed);
    let covered: HashSet<_> = members.iter().filter(is_proven).map(job).collect();
    for member in members {
        // A worker that has no stand-in is better than none.
        let has_stand_in = covered.contains(&job(member));
        let mut state = member.worker.state();
        state.trial = match state.trial {
            Trial::Undecided if !member.health.passes_probes() => Trial::Undecided,
            Trial::Undecided if has_stand_in => Trial::Pending,
            Trial::Undecided => Trial::Over,
            Trial::Blamed if member.admin_state == AdminState::Active => Trial::Over,
            other => other,
        };
        match state.trial {
            Trial::Pending => member.is_on_trial = true,
            Trial::Failed { .. } => member.serving &= !has_stand_in,
            Trial::Blamed => member.warnings.push(BLAMED.to_owned()),
            Trial::Undecided | Trial::Over => {}
        }
    }
}
