//! Keeps the list of daemons to exchange hints with, from `--peers` or else from the Leases.

use std::{cell::Cell, collections::BTreeSet, net::SocketAddr, time::Duration};

use futures_util::future::join_all;
use tokio::{task::spawn_blocking, time::sleep};
use tracing::warn;

use super::state::HintState;
use crate::config::{ListenAddress, MAX_PEERS};

const LOOK_UP_EVERY: Duration = Duration::from_secs(10);
const RETRY_LOOKUP_AFTER: Duration = Duration::from_secs(1);

pub(super) async fn follow(state: &HintState) {
    let named = &state.fleet.config().peers.named;
    if named.is_empty() {
        follow_leases(state).await
    } else {
        follow_names(state, named).await
    }
}

/// This daemon's own address is always a member, because two processes share it in a takeover.
async fn follow_leases(state: &HintState) {
    let (mut published, mut warned) = (state.fleet.daemons.peer_addresses.subscribe(), false);
    loop {
        let mut all = published.borrow_and_update().clone();
        all.insert(state.address);
        if all.len() > MAX_PEERS && !std::mem::replace(&mut warned, true) {
            warn!(
                "more than {MAX_PEERS} daemons have --peer-address, so they exchange hints in separate groups: route on fewer nodes"
            );
        }
        state.peers.send_replace(group_of(state.address, all));
        if published.changed().await.is_err() {
            return;
        }
    }
}

/// Splits the daemons into as few groups as [`MAX_PEERS`] allows. Every daemon gets the same groups.
fn group_of(own: SocketAddr, all: BTreeSet<SocketAddr>) -> BTreeSet<SocketAddr> {
    let size = all.len().div_ceil(all.len().div_ceil(MAX_PEERS));
    let first = all.range(..own).count() / size * size;
    all.into_iter().skip(first).take(size).collect()
}

/// Each name has a loop of its own, so that a slow lookup delays no other. A name whose lookup
/// fails keeps its last address.
async fn follow_names(state: &HintState, named: &[ListenAddress]) {
    let addresses = vec![Cell::new(None); named.len()];
    let own = Some(state.address).filter(|own| !own.ip().is_unspecified());
    let follow = async |name: &ListenAddress, address: &Cell<Option<SocketAddr>>| {
        let mut warned = false;
        loop {
            let asked = name.clone();
            if let Ok(Ok(found)) = spawn_blocking(move || asked.resolve()).await {
                address.set(Some(found));
                let all = addresses.iter().filter_map(Cell::get).chain(own);
                state.peers.send_replace(all.collect());
                sleep(LOOK_UP_EVERY).await;
            } else {
                if !std::mem::replace(&mut warned, true) {
                    warn!("cannot resolve the peer {name}, and will keep trying");
                }
                sleep(RETRY_LOOKUP_AFTER).await;
            }
        }
    };
    let names = named.iter().zip(&addresses);
    join_all(names.map(|(name, address)| follow(name, address))).await;
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn too_many_daemons_form_groups_that_all_agree_on() {
        for (daemons, groups) in [(1, 1), (64, 1), (65, 2), (200, 4)] {
            let address = |port| SocketAddr::from(([10, 0, 0, 1], port));
            let all: BTreeSet<_> = (0..daemons).map(address).collect();
            let mut found = BTreeSet::new();
            for &own in &all {
                let group = group_of(own, all.clone());
                assert!(group.contains(&own) && group.len() <= MAX_PEERS);
                found.insert(group);
            }
            assert_eq!(found.len(), groups);
            assert_eq!(found.iter().flatten().count(), all.len());
        }
    }
}
