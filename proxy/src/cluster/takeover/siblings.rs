//! Keeps in touch with the other processes that have, or had, this node's ports.
//!
//! A process that was replaced goes on with its streams, and a worker must not be stopped under
//! them. So each process tells its *siblings* its open legs and its tenants' use, on a socket of its own. The takeover's
//! connection cannot do that, because a process closes it once it is told to stop.

use std::{
    cell::{Cell, RefCell},
    collections::HashMap,
    io,
    os::{linux::net::SocketAddrExt, unix::net},
    rc::Rc,
    sync::{Arc, atomic::Ordering::Relaxed},
    time::Duration,
};

use anyhow::Result;
use futures_util::future::join_all;
use serde::{Deserialize, Serialize};
use tokio::{
    net::UnixListener,
    time::{sleep, timeout},
};

use super::message::Channel;
use crate::{
    cluster::{FleetRecord, PROCESS_ID, record::known_edits, settings::SettingEdit, takeover},
    scheduler::{TenantReport, Tenants},
    server::Server,
    util::supervisor,
};

const ASK_EVERY: Duration = Duration::from_millis(250);
const ANSWER_TIMEOUT: Duration = Duration::from_secs(1);
const MAX_SIBLINGS: usize = 64;

/// What a process sends to whoever connects, which answers with its own id. Later releases may add fields.
#[derive(Serialize, Deserialize)]
struct SiblingReport {
    /// Each is a slot's hash and the number of legs on it.
    legs: Vec<(u64, u32)>,
    #[serde(deserialize_with = "known_edits")]
    settings: Vec<SettingEdit>,
    /// Only the process that has the ports sends its workers.
    workers: Option<FleetRecord>,
    /// Those that have limits.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    tenants: Option<Vec<TenantReport>>,
}

pub(crate) struct Siblings {
    /// A random number, which names this process's socket.
    pub own_id: u64,
    pub has_served: Cell<bool>,
    server: Arc<Server>,
    /// The legs that each sibling last reported, by its id.
    legs: RefCell<HashMap<u64, Vec<(u64, u32)>>>,
}

fn address(id: u64) -> io::Result<net::SocketAddr> {
    net::SocketAddr::from_abstract_name(format!("pdproxy/process/{id:016x}"))
}

impl Siblings {
    pub fn start(server: Arc<Server>) -> Result<Rc<Self>> {
        let siblings = Rc::new(Self {
            own_id: *PROCESS_ID,
            has_served: Cell::new(false),
            server,
            legs: RefCell::default(),
        });
        let listener = takeover::listen(net::UnixListener::bind_addr(&address(siblings.own_id)?)?)?;
        supervisor::spawn_forever("the siblings' socket", siblings.clone().answer(listener));
        Ok(siblings)
    }

    fn tenants(&self) -> Option<&Tenants> {
        self.server.shared.scheduler.tenants.as_ref()
    }

    /// Gives the siblings time to ask for the tenants' last charges. Call this before the process exits.
    pub async fn until_heard(&self) {
        let has_limits = self
            .tenants()
            .is_some_and(|tenants| !tenants.totals().is_empty());
        if has_limits && !self.legs.borrow().is_empty() {
            sleep(3 * ASK_EVERY).await;
        }
    }

    /// This process and all of its living siblings.
    pub fn ids(&self) -> Vec<u64> {
        let legs = self.legs.borrow();
        legs.keys().copied().chain([self.own_id]).collect()
    }

    /// Returns once each has been asked for the first time.
    pub async fn add(self: &Rc<Self>, mut ids: Vec<u64>) {
        ids.retain(|&id| {
            let mut legs = self.legs.borrow_mut();
            let is_new = id != self.own_id && legs.len() < MAX_SIBLINGS && !legs.contains_key(&id);
            is_new && legs.insert(id, Vec::new()).is_none()
        });
        join_all(ids.iter().map(|&id| self.ask(id))).await;
        for id in ids {
            let siblings = self.clone();
            supervisor::spawn("the watch of a sibling", async move {
                while siblings.legs.borrow().contains_key(&id) {
                    sleep(ASK_EVERY).await;
                    siblings.ask(id).await;
                }
            });
        }
    }

    /// A sibling that does not answer keeps its legs, until it has exited.
    async fn ask(&self, id: u64) {
        match address(id).and_then(|address| takeover::connect(&address)) {
            Err(error) if error.kind() == io::ErrorKind::ConnectionRefused => {
                self.legs.borrow_mut().remove(&id);
                self.tenants()
                    .inspect(|tenants| tenants.siblings.forget(id));
            }
            Err(_) => return,
            Ok(stream) => {
                let receive = async {
                    let mut channel = Channel::new(stream)?;
                    let report = channel.receive::<SiblingReport>().await;
                    let _ = channel.send(&self.own_id, &[]).await;
                    report
                };
                let Ok(Ok((report, _))) = timeout(ANSWER_TIMEOUT, receive).await else {
                    return;
                };
                self.server.fleet.settings.merge(report.settings);
                self.legs.borrow_mut().insert(id, report.legs);
                if let Some((tenants, reports)) = self.tenants().zip(report.tenants) {
                    tenants.siblings.hear(id, reports, tenants);
                }
                // A process that is still starting has not had the ports, and has inherited the fleet.
                if let Some(workers) = report.workers
                    && self.has_served.get()
                    && !self.server.fleet.registry.receives_heartbeats()
                {
                    workers.follow(&self.server.fleet);
                }
            }
        }
        let mut totals = HashMap::<u64, u32>::new();
        for &(slot, legs) in self.legs.borrow().values().flatten() {
            let total = totals.entry(slot).or_default();
            *total = total.saturating_add(legs);
        }
        let snapshot = self.server.fleet.snapshot();
        for load in snapshot.views().iter().flat_map(|view| &view.worker.loads) {
            load.sibling_legs
                .store(totals.get(&load.hash).copied().unwrap_or(0), Relaxed);
        }
    }

    async fn answer(self: Rc<Self>, listener: UnixListener) {
        loop {
            let Ok((stream, _)) = listener.accept().await else {
                sleep(ASK_EVERY).await;
                continue;
            };
            let round_trip = async {
                let mut channel = Channel::new(stream)?;
                channel.send(&self.report(), &[]).await?;
                channel.receive::<u64>().await
            };
            // After a second takeover, this is how the first process learns of the third.
            if let Ok(Ok((id, _))) = timeout(ANSWER_TIMEOUT, round_trip).await {
                let siblings = self.clone();
                supervisor::spawn("the watch of a sibling", async move {
                    siblings.add(vec![id]).await
                });
            }
        }
    }

    fn report(&self) -> SiblingReport {
        let fleet = &self.server.fleet;
        let snapshot = fleet.snapshot();
        let loads = snapshot.views().iter().flat_map(|view| &view.worker.loads);
        let legs = loads.map(|load| (load.hash, load.legs()));
        let has_ports = fleet.registry.receives_heartbeats();
        SiblingReport {
            tenants: self.tenants().map(Tenants::totals),
            workers: has_ports.then(|| FleetRecord::of_workers(fleet)),
            legs: legs.filter(|&(_, legs)| legs > 0).collect(),
            settings: fleet.settings.edits_to_repeat(&fleet.registry),
        }
    }
}
