//! Watches the other daemons' Leases, and adds their workers to the fleet.
//!
//! A daemon is taken for dead when it has missed several renewals. Time is measured by counting
//! this daemon's own renewals as they come back through the watch. An outage of the API server
//! therefore makes no daemon seem dead, and the nodes' clocks need not agree.

use std::{
    collections::{BTreeMap, HashSet},
    net::SocketAddr,
    pin::pin,
    sync::Arc,
    time::Duration,
};

use k8s_openapi::{
    api::coordination::v1::{Lease, LeaseSpec},
    jiff::Timestamp,
};
use kube::{
    Api, ResourceExt,
    api::{DeleteParams, Preconditions},
    runtime::watcher::{self, Event, watcher},
};
use tokio::time::{Instant, timeout};
use tracing::{info, warn};

use super::record::{self, MISSED_RENEWALS, OwnLease};
use crate::{
    cluster::remote::{RemoteUpdate, WorkerReport},
    discovery::{
        Invalid,
        kubernetes::{CALL_TIMEOUT, CallFailures, FleetClient},
    },
    fleet::Fleet,
    observe::series,
};

/// A dead daemon's Lease is how a new daemon learns of its workers, so it is kept for a while. After
/// that its workers are not adopted either, because their addresses may belong to others by now.
const DELETE_AFTER: Duration = Duration::from_secs(3600);
/// A large fleet's listing can be slow, and asking again would only add to the API server's load.
const LISTING_TIMEOUT: Duration = Duration::from_secs(60);

struct LeaseHolder {
    spec: LeaseSpec,
    version: Option<String>,
    /// How often this daemon has renewed since the peer last did. `None` if the peer is dead.
    missed: Option<u32>,
    /// The last problem with the peer's record, kept so that it is logged once.
    fault: Option<Invalid>,
    /// The peer's workers that another daemon still lists. They are claimed again after each batch,
    /// because the peer's next write may be minutes away.
    contested: Vec<WorkerReport>,
    /// Where the peer receives hints, if it does.
    hints_address: Option<SocketAddr>,
}

struct PeerTable {
    own: Arc<str>,
    peers: BTreeMap<Arc<str>, LeaseHolder>,
    is_listing: bool,
    /// While the Leases are being listed, those seen so far.
    listed: HashSet<Arc<str>>,
    last_tick: Instant,
}

pub(super) async fn follow(api: FleetClient, own: OwnLease) {
    let fleet = &api.fleet;
    let leases = Api::<Lease>::default_namespaced(api.client);
    let mut failures = CallFailures::new("watch_leases");
    let wanted = watcher::Config::default().labels(&own.selector());
    let mut events = pin!(watcher(leases.clone(), wanted.clone()));
    let mut table = PeerTable {
        own: own.lease,
        peers: BTreeMap::new(),
        is_listing: true,
        listed: HashSet::new(),
        last_tick: Instant::now(),
    };
    loop {
        let limit = if table.is_listing {
            LISTING_TIMEOUT
        } else {
            CALL_TIMEOUT
        };
        let batch = tokio::select! {
            biased;
            batch = failures.next_batch(&mut events, fleet) => batch,
            () = api.stalls.detect(limit) => {
                failures.record("this daemon's own renewal did not come back, so the watches start again");
                events.set(watcher(leases.clone(), wanted.clone()));
                continue;
            }
        };
        table.apply_all(batch, fleet);
        if let Some((name, resource_version)) = table.take_expired() {
            let unless_renewed = DeleteParams::default().preconditions(Preconditions {
                resource_version,
                uid: None,
            });
            let delete = leases.delete(&name, &unless_renewed);
            if let Ok(Err(error)) = timeout(CALL_TIMEOUT, delete).await {
                failures.record(error);
            }
        }
    }
}

/// Compares two nodes' clocks, so it is used only where a small error does no harm.
fn time_since_renewal(spec: &LeaseSpec) -> Duration {
    spec.renew_time.as_ref().map_or(Duration::MAX, |renewed| {
        let since = Timestamp::now().duration_since(renewed.0);
        since.try_into().unwrap_or_default()
    })
}

fn is_recent(spec: &LeaseSpec) -> bool {
    time_since_renewal(spec) <= DELETE_AFTER
}

/// Our own Lease still says what the previous process on this node knew.
fn recall(lease: &Lease, update: &mut RemoteUpdate<'_>) {
    if lease.spec.as_ref().is_some_and(is_recent)
        && let Ok(contents) = record::read(lease, &update.fleet.config())
    {
        update.recall(contents.workers.iter().flatten());
        update.fleet.settings.merge(contents.settings);
    }
}

impl LeaseHolder {
    fn is_alive(&self) -> bool {
        self.missed.is_some()
    }
}

impl PeerTable {
    fn living(&self) -> impl Iterator<Item = &LeaseHolder> {
        self.peers.values().filter(|peer| peer.is_alive())
    }

    fn apply_all(&mut self, events: Vec<Event<Lease>>, fleet: &Fleet) {
        let mut update = RemoteUpdate::new(fleet);
        for event in events {
            self.apply(event, &mut update);
        }
        for (name, peer) in self.peers.iter_mut().filter(|(_, peer)| peer.is_alive()) {
            peer.contested = update.claim(name, std::mem::take(&mut peer.contested));
        }
        drop(update);
        let peers = self.peers.iter();
        let leases = peers.map(|(name, peer)| (name.clone(), peer.is_alive()));
        fleet.daemons.set_leases(leases.collect());
        let addresses = self.living().filter_map(|peer| peer.hints_address);
        fleet
            .daemons
            .peer_addresses
            .send_replace(addresses.collect());
    }

    fn apply(&mut self, event: Event<Lease>, update: &mut RemoteUpdate<'_>) {
        let name = |lease: &Lease| Arc::<str>::from(lease.name_any());
        match event {
            Event::Apply(lease) if name(&lease) == self.own => self.tick(update),
            Event::InitApply(lease) if name(&lease) == self.own => recall(&lease, update),
            Event::Apply(lease) => self.read(name(&lease), lease, update),
            Event::Delete(lease) => {
                self.peers.remove(&name(&lease));
                update.mark_daemon_lost(&name(&lease));
            }
            Event::Init => (self.is_listing, self.listed) = (true, HashSet::new()),
            Event::InitApply(lease) => {
                self.listed.insert(name(&lease));
                self.read(name(&lease), lease, update);
            }
            Event::InitDone => {
                self.is_listing = false;
                let gone = self
                    .peers
                    .extract_if(.., |name, _| !self.listed.contains(name));
                gone.for_each(|(name, _)| update.mark_daemon_lost(&name));
            }
        }
    }

    /// Counts one renewal of our own Lease. Writes for a change of workers come sooner than a
    /// renewal is due, and are not counted.
    fn tick(&mut self, update: &mut RemoteUpdate<'_>) {
        let daemons = 1 + self.living().count() as u32;
        if self.last_tick.elapsed() < record::period(daemons).mul_f64(0.9) {
            return;
        }
        self.last_tick = Instant::now();
        for (name, peer) in &mut self.peers {
            if peer.missed == Some(MISSED_RENEWALS) {
                warn!(
                    "daemon {name} has stopped renewing its Lease: its workers stay while they pass probes"
                );
                update.mark_daemon_lost(name);
                peer.missed = None;
            } else if let Some(missed) = &mut peer.missed {
                *missed += 1;
            }
        }
    }

    fn read(&mut self, name: Arc<str>, lease: Lease, update: &mut RemoteUpdate<'_>) {
        let config = &update.fleet.config();
        let version = lease.resource_version();
        let known = self.peers.get(&name);
        let is_full = self.peers.len() >= 2 * config.limits.max_workers as usize;
        if known.map_or(is_full, |known| known.version == version) {
            return;
        }
        let spec = lease.spec.clone().unwrap_or_default();
        let seconds = spec.lease_duration_seconds.unwrap_or(0).unsigned_abs();
        let is_alive = match known {
            Some(known) => known.spec.renew_time != spec.renew_time || known.is_alive(),
            None => time_since_renewal(&spec) < Duration::from_secs(seconds.into()),
        };
        if is_alive && !known.is_some_and(LeaseHolder::is_alive) {
            info!("daemon {name} shares its workers");
        }

        let record = record::read(&lease, config);
        // A daemon that has restarted does not know its workers until their next heartbeats.
        if record.is_err()
            || known.is_some_and(|known| known.spec.holder_identity != spec.holder_identity)
        {
            update.mark_daemon_lost(&name);
        }
        let (entries, hints_address) = match record {
            Ok(contents) => {
                if is_alive || is_recent(&spec) {
                    update.fleet.settings.merge(contents.settings);
                }
                (contents.workers, contents.peer_address)
            }
            Err(invalid) => (vec![Err(invalid)], None),
        };
        let fault = entries
            .iter()
            .find_map(|entry| entry.as_ref().err())
            .copied();
        if let Some(fault) = fault {
            metrics::counter!(series::REGISTRATIONS_REJECTED, "reason" => "invalid_lease")
                .increment(1);
            if known.is_none_or(|known| known.fault != Some(fault)) {
                warn!("refused some or all of the Lease {name}: {fault}");
            }
        }
        let reports = entries.into_iter().flatten().collect();
        let contested = if is_alive {
            update.replace_workers(&name, reports)
        } else {
            if let Some(renewed) = &spec.renew_time
                && is_recent(&spec)
            {
                update.adopt(&name, reports, renewed.0.into());
            }
            Vec::new()
        };
        let holder = LeaseHolder {
            spec,
            version,
            missed: is_alive.then_some(0),
            fault,
            contested,
            hints_address,
        };
        self.peers.insert(name, holder);
    }

    /// Returns a long-dead Lease to delete. Only the living daemon whose name sorts first does so.
    fn take_expired(&mut self) -> Option<(Arc<str>, Option<String>)> {
        let mut peers = self.peers.iter();
        if peers.any(|(name, peer)| *name < self.own && peer.is_alive()) {
            return None;
        }
        let has_expired =
            |_: &_, peer: &mut LeaseHolder| !peer.is_alive() && !is_recent(&peer.spec);
        let mut expired = self.peers.extract_if(.., has_expired);
        expired.next().map(|(name, peer)| (name, peer.version))
    }
}
