//! Accepts connections from members, and applies their hints.
//!
//! A peer's load belongs to its connection, and each figure expires unless it is repeated. So a
//! peer that dies, restarts or loses a hint leaves no load behind.

use std::{
    cell::RefCell,
    collections::{HashMap, HashSet},
    net::IpAddr,
    pin::pin,
    rc::Rc,
    sync::Arc,
    time::Duration,
};

use anyhow::{Result, ensure};
use metrics::{counter, gauge};
use tokio::{
    net::{TcpListener, TcpStream},
    sync::Semaphore,
    task::{JoinSet, yield_now},
    time::{Instant, timeout, timeout_at},
};
use tracing::warn;

use super::{
    format::{self, FormatError, Hint, MAX_BATCH, MAX_GREETING},
    signature::{self, Challenge, SIGNATURE_BYTES},
    state::{DOUBT_AFTER, EXPIRE_AFTER, HintState, REPEAT_EVERY, SOCKET_TYPE},
};
use crate::{
    config::MAX_PEERS, fleet::PeerLoad, listen, net::ZmtpConnection, observe::series,
    routing::PeerChanges, scheduler::PeerRequests,
};

/// A node has two processes during a takeover, and more if earlier ones are still draining.
const MAX_CONNECTIONS: usize = 4 * MAX_PEERS;
/// A new daemon may connect just before its Lease arrives here, so an unknown caller gets this long
/// to become a member. Nothing is read from it meanwhile.
const MEMBERSHIP_WAIT: Duration = Duration::from_secs(2);
const MAX_WAITING: usize = MAX_PEERS;
/// How many refusals are remembered, so that each is logged once. Later ones are only counted.
const MAX_LOGGED: usize = 1024;
/// With this many of the peers' totals, all are forgotten. Each is then learned as from a new peer.
const MAX_TOTALS: usize = 1 << 17;

#[derive(Clone, Copy, PartialEq, Eq, Hash, Debug, thiserror::Error)]
enum HintRefusal {
    #[error("the address is neither in --peers nor in a Lease of the fleet")]
    NotMember,
    #[error("{MAX_CONNECTIONS} connections are open already")]
    TooManyConnections,
    #[error("they are not signed with the key in --peer-key-file")]
    Unsigned,
    #[error(transparent)]
    Format(FormatError),
}

impl HintRefusal {
    const LABELS: [&str; 5] = [
        "not_member",
        "too_many_connections",
        "version",
        "invalid",
        "unsigned",
    ];

    fn label(self) -> &'static str {
        Self::LABELS[match self {
            Self::NotMember => 0,
            Self::TooManyConnections => 1,
            Self::Format(FormatError::Version(_)) => 2,
            Self::Format(FormatError::Invalid) => 3,
            Self::Unsigned => 4,
        }]
    }
}

pub(super) struct Receiver {
    state: Rc<HintState>,
    changes: RefCell<PeerChanges>,
    /// The processes whose hints are being received.
    processes: RefCell<HashSet<u64>>,
    /// What each process has spent for each tenant. This outlasts its connection.
    totals: RefCell<HashMap<(u64, u64), i64>>,
    connections: Semaphore,
    waiting: Semaphore,
    logged: RefCell<HashSet<(IpAddr, HintRefusal)>>,
}

/// One other process. Dropping it takes its load off the slots.
struct Peer<'a> {
    receiver: &'a Receiver,
    process: u64,
    /// The key is the slot's hash, and each load comes with the time when it was last reported.
    loads: HashMap<u64, (PeerLoad, Instant)>,
    /// The same by the tenant's hash.
    tenants: HashMap<u64, (PeerRequests, Instant)>,
    last_expiry: Instant,
}

impl Receiver {
    pub fn new(state: Rc<HintState>) -> Self {
        for reason in HintRefusal::LABELS {
            counter!(series::PEERS_REFUSED, "reason" => reason).increment(0);
        }
        let receiver = Self {
            state,
            changes: PeerChanges::new().into(),
            processes: RefCell::default(),
            totals: RefCell::default(),
            connections: Semaphore::new(MAX_CONNECTIONS),
            waiting: Semaphore::new(MAX_WAITING),
            logged: RefCell::default(),
        };
        receiver.count_peers();
        receiver
    }

    /// Runs until the future is dropped, which also closes the peers' connections.
    pub async fn accept(self: Rc<Self>, listener: TcpListener) {
        let mut connections = JoinSet::new();
        loop {
            let (stream, caller) = listen::accept(&listener).await;
            while connections.try_join_next().is_some() {}
            let (receiver, caller) = (self.clone(), caller.ip().to_canonical());
            connections.spawn_local(async move {
                if let Err(error) = receiver.serve(stream, caller).await
                    && let Ok(refusal) = error.downcast()
                {
                    receiver.refuse(caller, refusal);
                }
            });
        }
    }

    /// The error is a [`HintRefusal`], unless the connection has closed or fallen silent.
    async fn serve(&self, stream: TcpStream, caller: IpAddr) -> Result<()> {
        ensure!(self.is_peer_soon(caller).await, HintRefusal::NotMember);
        let permit = self.connections.try_acquire();
        let _permit = permit.map_err(|_| HintRefusal::TooManyConnections)?;
        let mut connection = in_time(ZmtpConnection::open(stream, SOCKET_TYPE)).await?;
        let greeting = in_time(connection.receive(MAX_GREETING)).await?.concat();
        let key = self.state.key.as_ref();
        let (process, proof) = format::read_greeting(&greeting).map_err(HintRefusal::Format)?;
        let proof = proof.get(..SIGNATURE_BYTES).unwrap_or_default();
        let is_signed = key.is_none_or(|key| signature::matches(key.sign_greeting(process), proof));
        ensure!(is_signed, HintRefusal::Unsigned);
        // A process that knows this daemon by two addresses must not have its load counted twice.
        if self.processes.borrow().contains(&process) {
            return Ok(());
        }
        let peer = (process != self.state.process).then(|| Peer::new(self, process));
        let challenge: Challenge = rand::random();
        let mut signatures = key.map(|key| key.signatures(challenge));
        let greeting = format::greeting(self.state.process, key.map_or(&[], |_| &challenge));
        in_time(connection.send(&[&greeting])).await?;
        let Some(mut peer) = peer else {
            connection.closed().await;
            return Ok(());
        };
        let received = counter!(series::HINTS_RECEIVED);
        let limit = MAX_BATCH + key.map_or(0, |_| SIGNATURE_BYTES);
        loop {
            let mut frames = in_time(peer.await_next(connection.receive(limit as u64))).await?;
            ensure!(self.is_peer(caller), HintRefusal::NotMember);
            if let Some(signatures) = &mut signatures {
                let given = frames.pop().unwrap_or_default();
                let is_signed = matches!(&frames[..], [batch] if signature::matches(signatures.of_next(batch), &given));
                ensure!(is_signed, HintRefusal::Unsigned);
            }
            for frame in frames {
                let hints = format::decode(&frame).map_err(HintRefusal::Format)?;
                let count = hints.len() as u64;
                peer.apply(hints);
                received.increment(count);
            }
            // One busy peer must not hold up the others' hints, or ours.
            yield_now().await;
        }
    }

    fn is_peer(&self, caller: IpAddr) -> bool {
        let peers = self.state.peers.borrow();
        peers.iter().any(|peer| peer.ip() == caller)
    }

    async fn is_peer_soon(&self, caller: IpAddr) -> bool {
        let mut peers = self.state.peers.subscribe();
        let deadline = Instant::now() + MEMBERSHIP_WAIT;
        while !self.is_peer(caller) {
            let Ok(_permit) = self.waiting.try_acquire() else {
                return false;
            };
            if !matches!(timeout_at(deadline, peers.changed()).await, Ok(Ok(()))) {
                return false;
            }
        }
        true
    }

    fn count_peers(&self) {
        let count = self.processes.borrow().len() as u32;
        self.state.fleet.daemons.set_heard(count);
        gauge!(series::PEERS_CONNECTED).set(count);
    }

    fn refuse(&self, caller: IpAddr, refusal: HintRefusal) {
        counter!(series::PEERS_REFUSED, "reason" => refusal.label()).increment(1);
        let mut logged = self.logged.borrow_mut();
        if logged.len() < MAX_LOGGED && logged.insert((caller, refusal)) {
            warn!("refused hints from {caller}: {refusal}");
        }
    }
}

/// Refuses a peer that breaks ZMTP.
async fn in_time<T>(step: impl Future<Output = Result<T>>) -> Result<T> {
    let result = timeout(EXPIRE_AFTER, step).await?;
    let breaks_zmtp = matches!(&result, Err(error) if !error.is::<std::io::Error>());
    ensure!(!breaks_zmtp, HintRefusal::Format(FormatError::Invalid));
    result
}

impl<'a> Peer<'a> {
    fn new(receiver: &'a Receiver, process: u64) -> Self {
        receiver.processes.borrow_mut().insert(process);
        receiver.count_peers();
        Self {
            receiver,
            process,
            loads: HashMap::new(),
            tenants: HashMap::new(),
            last_expiry: Instant::now(),
        }
    }

    async fn await_next<T>(&mut self, batch: impl Future<Output = T>) -> T {
        let mut batch = pin!(batch);
        if let Ok(batch) = timeout(DOUBT_AFTER, &mut batch).await {
            return batch;
        }
        for (load, _) in self.loads.values_mut() {
            load.forget_backlog();
        }
        self.forget_lanes();
        batch.await
    }

    fn forget_lanes(&self) {
        let scheduler = &self.receiver.state.shared.scheduler;
        scheduler.slots.queue.forget_peer(self.process);
    }

    fn apply(&mut self, hints: Vec<Hint>) {
        let (state, now) = (&self.receiver.state, Instant::now());
        let (slots, mut changes) = (state.slots(), self.receiver.changes.borrow_mut());
        for hint in hints {
            match hint {
                Hint::Routing(change) => changes.apply(change, state.router(), &slots),
                Hint::Setting(_) if state.key.is_none() => {}
                Hint::Setting(edit) => state.fleet.settings.merge([edit]),
                Hint::Tenant(report) => {
                    let tenants = state.shared.scheduler.tenants.as_ref();
                    let tenants =
                        tenants.filter(|tenants| !tenants.siblings.has_heard(self.process));
                    let mut totals = self.receiver.totals.borrow_mut();
                    if totals.len() == MAX_TOTALS {
                        totals.clear();
                    }
                    let known = report
                        .totals
                        .and_then(|new| totals.insert((self.process, report.tenant), new.spent));
                    // The old count goes first, so that the peer's requests are never counted twice.
                    self.tenants.remove(&report.tenant);
                    if let Some(requests) = tenants.and_then(|tenants| tenants.hear(report, known))
                    {
                        self.tenants.insert(report.tenant, (requests, now));
                    }
                }
                Hint::Lane(report) => state
                    .shared
                    .scheduler
                    .slots
                    .queue
                    .hear(self.process, &report),
                Hint::Load {
                    slot,
                    work,
                    legs,
                    backlog,
                } => {
                    let previous = self.loads.remove(&slot);
                    let Some(found) = slots.get(slot).filter(|_| legs > 0) else {
                        continue;
                    };
                    // A worker that has registered anew has new counters.
                    let mut load = match previous {
                        Some((load, _)) if Arc::ptr_eq(load.slot(), &found.load) => load,
                        _ => PeerLoad::new(found.load.clone()),
                    };
                    load.set(work, legs, backlog);
                    self.loads.insert(slot, (load, now));
                }
            }
        }
        if now - self.last_expiry >= REPEAT_EVERY {
            self.last_expiry = now;
            self.loads.retain(|_, (_, at)| now - *at < EXPIRE_AFTER);
            self.tenants.retain(|_, (_, at)| now - *at < EXPIRE_AFTER);
        }
    }
}

impl Drop for Peer<'_> {
    fn drop(&mut self) {
        self.loads.clear();
        self.tenants.clear();
        self.forget_lanes();
        self.receiver.processes.borrow_mut().remove(&self.process);
        self.receiver.count_peers();
    }
}
