//! Holds the keys and certificates that the flags name, and reads their files again on demand.

use std::sync::Arc;

use anyhow::Result;
use arc_swap::ArcSwap;
use tokio_rustls::TlsAcceptor;

use super::http::tls;
use crate::{
    config::{Config, Keys, pem},
    upstream::{Tls, WorkerCredentials},
};

pub(crate) struct Credentials {
    pub(super) for_clients: ArcSwap<ClientCredentials>,
    pub(super) for_workers: Arc<ArcSwap<WorkerCredentials>>,
}

pub(super) struct ClientCredentials {
    pub keys: Keys,
    pub tls: Option<TlsAcceptor>,
}

impl Credentials {
    pub fn read(config: &Config) -> Result<Self> {
        let access = &config.access;
        let keys = access.read_keys()?;
        let authorities = pem::authorities(("--worker-ca-path", access.worker_ca_path.as_deref()))?;
        let identity = pem::identity(
            ("--worker-cert-path", access.worker_cert_path.as_deref()),
            ("--worker-key-path", access.worker_key_path.as_deref()),
        )?;
        let unverified = config
            .sidecar
            .as_ref()
            .map(|flags| flags.unverified_roles.clone());
        let for_workers = WorkerCredentials {
            tls: Tls::new(authorities, identity).trusting(unverified.unwrap_or_default()),
            api_key: keys.worker.clone(),
        };
        let tls = tls::acceptor(config)?;
        Ok(Self {
            for_clients: ArcSwap::from_pointee(ClientCredentials { keys, tls }),
            for_workers: Arc::new(ArcSwap::from_pointee(for_workers)),
        })
    }

    /// Changes nothing unless every file can be used. Open connections keep their TLS sessions.
    pub fn reload(&self, config: &Config) -> Result<()> {
        let fresh = Self::read(config)?;
        self.for_clients.store(fresh.for_clients.into_inner());
        self.for_workers.store(fresh.for_workers.load_full());
        Ok(())
    }
}
