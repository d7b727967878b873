//! The state that all shards share, including whether the process is draining or has been replaced.

use std::{
    net::IpAddr,
    sync::{
        Arc, OnceLock,
        atomic::{
            AtomicBool,
            Ordering::{Relaxed, SeqCst},
        },
    },
    time::Duration,
};

use arc_swap::ArcSwapOption;
use hyper::HeaderMap;
use tokio::{sync::watch, time::Instant};
use tokio_util::task::TaskTracker;

use super::{
    Credentials, Routes,
    auth::{AccessLevel, Rules},
};
use crate::{
    cluster::state_file::StateFile,
    config::Config,
    error::Error,
    fleet::Fleet,
    generation::export_cleanup_zeros,
    observe::Tracer,
    request,
    scheduler::{Tenant, Tenants},
    upstream::Upstream,
};

pub(crate) struct Server {
    pub fleet: Arc<Fleet>,
    pub shared: Arc<request::Shared>,
    pub credentials: Credentials,
    pub routes: Arc<dyn Routes>,
    /// Connections read it at every poll, and no reload changes it.
    pub(super) client_timeout: Duration,
    pub state_file: OnceLock<StateFile>,
    /// Tells the shards of a new configuration.
    pub(super) reloads: watch::Sender<()>,
    terminating: AtomicBool,
    /// A successor has its copy of the fleet, so an edit made here would be lost.
    fleet_offered: AtomicBool,
    /// When another process took over the ports.
    replaced: ArcSwapOption<Instant>,
    pub connections: TaskTracker,
}

impl Server {
    pub fn new(
        config: Arc<Config>,
        fleet: Arc<Fleet>,
        credentials: Credentials,
        tenants: Option<Tenants>,
        tracer: Option<Tracer>,
        routes: Arc<dyn Routes>,
    ) -> Self {
        export_cleanup_zeros();
        Self {
            shared: Arc::new(request::Shared::new(&config, tenants, tracer)),
            fleet,
            credentials,
            client_timeout: config.deadlines.client,
            state_file: OnceLock::new(),
            reloads: watch::Sender::default(),
            routes,
            terminating: AtomicBool::new(false),
            fleet_offered: AtomicBool::new(false),
            replaced: ArcSwapOption::empty(),
            connections: TaskTracker::new(),
        }
    }

    pub fn config(&self) -> Arc<Config> {
        self.fleet.config()
    }

    pub fn reconfigure(&self, config: &Arc<Config>) {
        self.shared.reconfigure(&self.config(), config);
        self.fleet.reconfigure(config);
        self.reloads.send_replace(());
    }

    /// Does nothing without `--state-file`, or while that is a successor's to write.
    pub async fn save_state(&self) -> anyhow::Result<()> {
        match self.state_file.get().filter(|_| !self.is_fleet_offered()) {
            Some(file) => file.save_fleet(&self.fleet).await,
            None => Ok(()),
        }
    }

    /// Connections to workers, for the calling thread.
    pub fn upstream(&self) -> Upstream {
        Upstream::new(self.credentials.for_workers.clone())
    }

    /// The one check of who is trusted. Returns the caller's tenant, if any flag needs tenants.
    pub(super) fn authorize(
        &self,
        config: &Config,
        needed: AccessLevel,
        peer: IpAddr,
        headers: &mut HeaderMap,
    ) -> Result<Option<Arc<Tenant>>, Error> {
        let tenants = self.shared.scheduler.tenants.as_ref().map(Tenants::current);
        let rules = Rules {
            config,
            keys: &self.credentials.for_clients.load().keys,
            tenants: tenants.as_ref().map(|directory| &***directory),
        };
        rules.check(needed, peer, headers)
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

    pub fn is_fleet_offered(&self) -> bool {
        self.fleet_offered.load(SeqCst)
    }

    pub(super) fn replaced_at(&self) -> Option<Instant> {
        self.replaced.load().as_deref().copied()
    }

    pub async fn until_no_work(&self) {
        // Closing only lets the wait end. Work can still be added.
        self.shared.work.close();
        self.shared.work.wait().await;
    }

    /// Waits until there is no work and no client is connected.
    pub async fn until_quiet(&self) {
        self.connections.close();
        while !(self.connections.is_empty() && self.shared.work.is_empty()) {
            self.connections.wait().await;
            self.until_no_work().await;
        }
    }

    /// Why no request can be served, or `None` if one can.
    pub fn unready_reason(&self) -> Option<String> {
        if self.is_terminating() {
            Some("shutting down".to_owned())
        } else {
            self.fleet.snapshot().unready_reason()
        }
    }

    /// Whether clients are asked to take their next request to another connection.
    pub(super) fn is_closing_connections(&self) -> bool {
        self.terminating.load(Relaxed) || self.replaced_at().is_some()
    }

    pub fn check_is_serving(&self) -> Result<(), Error> {
        if self.is_terminating() {
            Err(Error::Unavailable("the proxy is shutting down".into()))
        } else {
            Ok(())
        }
    }

    /// Once another process has the ports, there is no reason to refuse what still comes here.
    pub(super) fn is_terminating(&self) -> bool {
        self.terminating.load(Relaxed) && self.replaced_at().is_none()
    }
}
