//! The client's side: shards, connections, routes and admission.

mod account;
mod admission;
mod auth;
mod bulk;
mod connection;
mod cors;
mod intake;
mod probes;
mod respond;
mod routes;
mod service;
mod shard;
mod tls;
mod watched;
mod worker_edits;
mod worker_views;

use std::sync::{
    Arc,
    atomic::{
        AtomicBool,
        Ordering::{Relaxed, SeqCst},
    },
};

use anyhow::Result;
use arc_swap::ArcSwapOption;
use tokio::time::Instant;
use tokio_rustls::TlsAcceptor;
use tokio_util::task::TaskTracker;

pub(crate) use self::shard::ShardHandle;
use self::{admission::Admission, intake::BufferBudget};
use crate::{
    config::{Config, Keys},
    fleet::Fleet,
    handoff,
    telemetry::span::Tracer,
    upstream::{Tls, Upstream},
};

/// What all shards share.
pub(crate) struct Server {
    pub config: Arc<Config>,
    pub fleet: Arc<Fleet>,
    pub handoffs: Arc<handoff::Shared>,
    pub admission: Admission,
    pub buffers: Arc<BufferBudget>,
    tracer: Option<Tracer>,
    keys: Keys,
    client_tls: Option<TlsAcceptor>,
    worker_tls: Arc<Tls>,
    terminating: AtomicBool,
    /// A successor has its copy of the fleet, so an edit made here would be lost.
    fleet_offered: AtomicBool,
    /// Since when another process has had the ports.
    replaced: ArcSwapOption<Instant>,
    connections: TaskTracker,
}

/// The files that the flags name, read before any port is taken.
pub(crate) struct Credentials {
    keys: Keys,
    client_tls: Option<TlsAcceptor>,
    worker_tls: Tls,
}

impl Credentials {
    pub fn read(config: &Config) -> Result<Self> {
        Ok(Self {
            keys: config.access.read_keys()?,
            client_tls: tls::acceptor(&config.access)?,
            worker_tls: Tls::trusting(config.access.worker_ca_path.as_deref())?,
        })
    }
}

impl Server {
    pub fn new(
        config: Arc<Config>,
        fleet: Arc<Fleet>,
        credentials: Credentials,
        tracer: Option<Tracer>,
    ) -> Self {
        Self {
            admission: Admission::new(&config.limits),
            buffers: Arc::new(BufferBudget::new(config.limits.max_buffered_bytes)),
            handoffs: Arc::new(handoff::Shared::new(&config)),
            config,
            fleet,
            tracer,
            keys: credentials.keys,
            client_tls: credentials.client_tls,
            worker_tls: Arc::new(credentials.worker_tls),
            terminating: AtomicBool::new(false),
            fleet_offered: AtomicBool::new(false),
            replaced: ArcSwapOption::empty(),
            connections: TaskTracker::new(),
        }
    }

    /// Connections to workers, for the calling thread.
    pub fn upstream(&self) -> Upstream {
        Upstream::new(self.worker_tls.clone(), self.keys.worker.clone())
    }

    /// From now on probes and new requests get 503.
    pub fn terminate(&self) {
        self.terminating.store(true, Relaxed);
    }

    /// While replaced, every response asks its client to reconnect.
    pub fn set_replaced(&self, replaced: bool) {
        self.replaced.store(replaced.then(|| Instant::now().into()));
    }

    pub fn set_fleet_offered(&self, offered: bool) {
        self.fleet_offered.store(offered, SeqCst);
    }

    fn is_fleet_offered(&self) -> bool {
        self.fleet_offered.load(SeqCst)
    }

    fn replaced_at(&self) -> Option<Instant> {
        self.replaced.load().as_deref().copied()
    }

    pub async fn until_no_work(&self) {
        // Closing only lets the wait end. Work can still be added.
        self.handoffs.work.close();
        self.handoffs.work.wait().await;
    }

    /// Until no client is connected either.
    pub async fn until_quiet(&self) {
        self.connections.close();
        while !(self.connections.is_empty() && self.handoffs.work.is_empty()) {
            self.connections.wait().await;
            self.until_no_work().await;
        }
    }

    /// Once another process has the ports, there is no reason to refuse what still comes here.
    fn is_terminating(&self) -> bool {
        self.terminating.load(Relaxed) && self.replaced_at().is_none()
    }
}
