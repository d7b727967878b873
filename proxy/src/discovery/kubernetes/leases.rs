//! Watches the other daemons' Leases.
//!
//! Time passes here only as this daemon's own renewals come back through the watch. So an API
//! server that is away makes nobody seem dead, and no two clocks need agree.

use std::{
    collections::{BTreeMap, HashSet},
    pin::pin,
    sync::Arc,
    time::Duration,
};

use k8s_openapi::{
    api::coordination::v1::{Lease, LeaseSpec},
    jiff::Timestamp,
};
use kube::{
    Api, Client,
    api::{DeleteParams, Preconditions},
    runtime::watcher::{self, Event, watcher},
};
use tokio::time::{Instant, timeout};
use tracing::{info, warn};

use super::{
    CALL_WITHIN, Setbacks,
    record::{self, Author, MISSED_RENEWALS},
};
use crate::{
    config::Config,
    discovery::registration::Invalid,
    fleet::{Fleet, RemoteUpdate, WorkerReport},
    telemetry::series,
};

/// A dead daemon's Lease is how a new daemon learns of its workers, so it is kept for a while.
const DELETE_AFTER: Duration = Duration::from_secs(3600);

struct Peer {
    spec: LeaseSpec,
    version: Option<String>,
    /// Renewals of ours since its last. `None` once it is taken for dead.
    missed: Option<u32>,
    /// What was last wrong with its record, so that it is logged once.
    fault: Option<Invalid>,
    /// Its workers that another daemon has yet to let go of. Its next write may be minutes away.
    contested: Vec<WorkerReport>,
}

struct Roster {
    own: Arc<str>,
    config: Arc<Config>,
    peers: BTreeMap<Arc<str>, Peer>,
    /// While the Leases are being listed, those seen so far.
    listed: HashSet<Arc<str>>,
    last_tick: Instant,
}

pub(super) async fn follow(client: Client, author: Author, config: Arc<Config>, fleet: Arc<Fleet>) {
    let (leases, setbacks) = (
        Api::<Lease>::default_namespaced(client),
        Setbacks::of("watch_leases"),
    );
    let wanted = watcher::Config::default().labels(&author.selector());
    let mut events = pin!(watcher(leases.clone(), wanted));
    let mut roster = Roster {
        own: author.lease,
        config,
        peers: BTreeMap::new(),
        listed: HashSet::new(),
        last_tick: Instant::now(),
    };
    loop {
        let batch = setbacks.next_batch(&mut events, &fleet).await;
        {
            let mut hearing = fleet.remote_update();
            batch
                .into_iter()
                .for_each(|event| roster.take(event, &mut hearing));
            roster.renew_claims(&mut hearing);
        }
        fleet.set_daemons(roster.daemons());
        if let Some((name, resource_version)) = roster.take_garbage() {
            let preconditions = Some(Preconditions {
                resource_version,
                uid: None,
            });
            let unless_renewed = DeleteParams {
                preconditions,
                ..DeleteParams::default()
            };
            if let Ok(Err(error)) =
                timeout(CALL_WITHIN, leases.delete(&name, &unless_renewed)).await
            {
                setbacks.note(error);
            }
        }
    }
}

/// By the two clocks, which is good enough where a mistake costs only some probes or one write.
fn silence(spec: &LeaseSpec) -> Duration {
    let since = spec
        .renew_time
        .as_ref()
        .map(|renewed| Timestamp::now().duration_since(renewed.0));
    since.map_or(Duration::MAX, |since| since.try_into().unwrap_or_default())
}

impl Roster {
    fn daemons(&self) -> u32 {
        1 + self
            .peers
            .values()
            .filter(|peer| peer.missed.is_some())
            .count() as u32
    }

    fn take(&mut self, event: Event<Lease>, hearing: &mut RemoteUpdate<'_>) {
        let name =
            |lease: &Lease| Arc::<str>::from(lease.metadata.name.as_deref().unwrap_or_default());
        match event {
            Event::Apply(lease) if name(&lease) == self.own => self.tick(hearing),
            Event::InitApply(lease) if name(&lease) == self.own => {}
            Event::Apply(lease) => self.read(name(&lease), lease, hearing),
            Event::Delete(lease) => {
                self.peers.remove(&name(&lease));
                hearing.mark_daemon_lost(&name(&lease));
            }
            Event::Init => self.listed.clear(),
            Event::InitApply(lease) => {
                self.listed.insert(name(&lease));
                self.read(name(&lease), lease, hearing);
            }
            Event::InitDone => {
                let gone = self
                    .peers
                    .extract_if(.., |name, _| !self.listed.contains(name));
                gone.for_each(|(name, _)| hearing.mark_daemon_lost(&name));
            }
        }
    }

    fn renew_claims(&mut self, hearing: &mut RemoteUpdate<'_>) {
        for (name, peer) in self
            .peers
            .iter_mut()
            .filter(|(_, peer)| peer.missed.is_some())
        {
            peer.contested = hearing.claim(name, std::mem::take(&mut peer.contested));
        }
    }

    /// Writes that only bring news come faster than renewals, and do not count.
    fn tick(&mut self, hearing: &mut RemoteUpdate<'_>) {
        if self.last_tick.elapsed() < record::period(self.daemons()).mul_f64(0.9) {
            return;
        }
        self.last_tick = Instant::now();
        for (name, peer) in &mut self.peers {
            if peer.missed == Some(MISSED_RENEWALS) {
                warn!(
                    "daemon {name} has stopped renewing its Lease: its workers stay while they pass probes"
                );
                hearing.mark_daemon_lost(name);
            }
            peer.missed = peer
                .missed
                .filter(|&missed| missed < MISSED_RENEWALS)
                .map(|missed| missed + 1);
        }
    }

    fn read(&mut self, name: Arc<str>, lease: Lease, hearing: &mut RemoteUpdate<'_>) {
        let (spec, known) = (
            lease.spec.clone().unwrap_or_default(),
            self.peers.get(&name),
        );
        let is_full = self.peers.len() >= 2 * self.config.limits.max_workers as usize;
        if known.map_or(is_full, |known| {
            known.version == lease.metadata.resource_version
        }) {
            return;
        }
        let lasts = Duration::from_secs(
            spec.lease_duration_seconds
                .unwrap_or(0)
                .unsigned_abs()
                .into(),
        );
        let lives = known.map_or_else(
            || silence(&spec) < lasts,
            |known| known.spec.renew_time != spec.renew_time || known.missed.is_some(),
        );
        if lives && known.is_none_or(|known| known.missed.is_none()) {
            info!("daemon {name} shares its workers");
        }

        let record = record::read(&lease, &self.config);
        // A daemon that has restarted does not know its workers until their next heartbeats.
        if record.is_err()
            || known.is_some_and(|known| known.spec.holder_identity != spec.holder_identity)
        {
            hearing.mark_daemon_lost(&name);
        }
        let entries = record.unwrap_or_else(|invalid| vec![Err(invalid)]);
        let fault = entries
            .iter()
            .find_map(|entry| entry.as_ref().err().copied());
        if let Some(fault) = fault {
            metrics::counter!(series::REGISTRATIONS_REJECTED, "reason" => "invalid_lease")
                .increment(1);
            if known.is_none_or(|known| known.fault != Some(fault)) {
                warn!("refused some or all of the Lease {name}: {fault}");
            }
        }
        let testimonies = entries.into_iter().flatten().collect();
        let contested = if lives {
            hearing.replace_workers(&name, testimonies)
        } else {
            hearing.adopt(&name, testimonies);
            Vec::new()
        };
        let version = lease.metadata.resource_version;
        self.peers.insert(
            name,
            Peer {
                spec,
                version,
                missed: lives.then_some(0),
                fault,
                contested,
            },
        );
    }

    /// A Lease to delete, if this is the first of the living daemons by name.
    fn take_garbage(&mut self) -> Option<(Arc<str>, Option<String>)> {
        if self
            .peers
            .iter()
            .any(|(name, peer)| *name < self.own && peer.missed.is_some())
        {
            return None;
        }
        let mut garbage = self.peers.extract_if(.., |_, peer| {
            peer.missed.is_none() && silence(&peer.spec) > DELETE_AFTER
        });
        garbage.next().map(|(name, peer)| (name, peer.version))
    }
}
