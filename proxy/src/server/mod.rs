//! The client's side: shards, connections, routes and admission.

mod admission;
mod auth;
mod connection;
mod intake;
mod respond;
mod routes;
mod service;
mod shard;
mod status;
mod tls;
mod watched;

use std::sync::{
    Arc,
    atomic::{AtomicBool, Ordering::Relaxed},
};

use anyhow::Result;
use tokio_rustls::TlsAcceptor;

pub(crate) use self::shard::start as start_shard;
use self::{admission::Admission, intake::BufferBudget};
use crate::{
    config::{Config, Keys},
    fleet::Fleet,
    handoff,
    upstream::{Tls, Upstream},
};

/// What all shards share.
pub(crate) struct Server {
    pub config: Arc<Config>,
    pub fleet: Arc<Fleet>,
    pub handoffs: Arc<handoff::Shared>,
    pub admission: Admission,
    pub buffers: Arc<BufferBudget>,
    keys: Keys,
    client_tls: Option<TlsAcceptor>,
    worker_tls: Arc<Tls>,
    terminating: AtomicBool,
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
    pub fn new(config: Arc<Config>, fleet: Arc<Fleet>, credentials: Credentials) -> Self {
        Self {
            admission: Admission::new(&config.limits),
            buffers: Arc::new(BufferBudget::new(config.limits.max_buffered_bytes)),
            config,
            fleet,
            handoffs: Arc::default(),
            keys: credentials.keys,
            client_tls: credentials.client_tls,
            worker_tls: Arc::new(credentials.worker_tls),
            terminating: AtomicBool::new(false),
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

    fn is_terminating(&self) -> bool {
        self.terminating.load(Relaxed)
    }
}
