//! Keeps apart the MoRI-IO workers that a restart has left unable to transfer.
//!
//! The worker that moves the KV caches its peer's memory keys under the peer's handshake address,
//! and never drops them. That worker is decode in READ, and prefill in WRITE. If the peer restarts
//! at that address, every transfer between the two fails or hangs until the other restarts too.

use crate::{
    fleet::{MoriioMode, WorkerView, snapshot::StaleMark},
    role::Role,
};

/// Clients see this, so it names no address.
pub(crate) const PROBLEM: &str = "a worker has restarted at a handshake_port that its peers have \
    cached: restart it with a new port from `pdproxy worker-config`, or restart those peers";

pub(super) fn are_apart(one: &WorkerView, other: &WorkerView) -> bool {
    match one.stale_mark.zip(other.stale_mark) {
        Some((StaleMark::ReusedPortAt(reuse), StaleMark::CachedBefore(since)))
        | Some((StaleMark::CachedBefore(since), StaleMark::ReusedPortAt(reuse))) => since <= reuse,
        _ => false,
    }
}

pub(crate) fn mark(views: &mut [WorkerView]) {
    for (mode, mover) in [
        (MoriioMode::Read, Role::Decode),
        (MoriioMode::Write, Role::Prefill),
    ] {
        let (mut movers, mut peers): (Vec<_>, Vec<_>) = views
            .iter_mut()
            .filter(|view| view.worker.spec.mode() == Some(mode))
            .partition(|view| view.role() == mover);
        let first_used = |view: &WorkerView| view.info.start?.first_used;
        let Some(earliest_use) = movers.iter().filter_map(|view| first_used(view)).min() else {
            continue;
        };
        let reused_at = |view: &WorkerView| view.info.start?.port_reused_at;
        let reuse = |view: &WorkerView| reused_at(view).filter(|&at| at > earliest_use);
        let mut reuses: Vec<_> = peers.iter().filter_map(|view| reuse(view)).collect();
        reuses.sort_unstable();
        for mover in &mut movers {
            let next_reuse = |used| reuses.get(reuses.partition_point(|&at| at <= used));
            mover.stale_mark = first_used(mover)
                .and_then(next_reuse)
                .map(|&at| StaleMark::CachedBefore(at));
        }
        for peer in &mut peers {
            peer.stale_mark = reuse(peer).map(StaleMark::ReusedPortAt);
            if peer.stale_mark.is_some() {
                count_and_warn(peer, &movers);
            }
        }
    }
}

fn count_and_warn(peer: &mut WorkerView, movers: &[&mut WorkerView]) {
    let is_stale = |mover: &WorkerView| {
        are_apart(peer, mover)
            && mover.health.passes_probes()
            && mover.group.key.pairs_with(peer.group.key)
            && mover.info.models.shares_weights_with(&peer.info.models)
    };
    peer.stale_peers = movers.iter().filter(|mover| is_stale(mover)).count();
    if let (1.., [mover, ..]) = (peer.stale_peers, movers) {
        let role = mover.role();
        peer.warnings.push(format!(
            "it has restarted at its old handshake_port, so it is kept apart from the {role} workers that ran before: \
             restart it with a new port from `pdproxy worker-config`, or restart those workers"
        ));
    }
}
