//! Checks the workers that a request names, and finds them in the fleet.

use std::{
    future::pending,
    net::{IpAddr, SocketAddr},
    sync::Arc,
    time::Duration,
};

use anyhow::Result;
use arc_swap::ArcSwapOption;
use tokio::{
    sync::Notify,
    time::{sleep, timeout},
};
use tracing::{info, warn};

use super::{
    PoolPods,
    headers::{GatewayHeaders, no_such_rank},
    named,
    nodes::Nodes,
    plan::GatewayChoice,
    specs,
};
use crate::{
    config::{Config, SidecarSettings},
    error::Error,
    fleet::{Fleet, Origin, WorkerView},
    net::{Endpoint, Host, check_worker_ip, networks},
    role::Role,
};

const MIN_RESOLVE_PAUSE: Duration = Duration::from_secs(1);

pub(crate) struct Sidecar {
    config: Arc<Config>,
    fleet: Arc<Fleet>,
    /// Present if prefill workers must be pods of the InferencePool.
    pub pool: Option<PoolPods>,
    nodes: ArcSwapOption<Nodes>,
    /// Notified when a request suggests that a node has moved.
    resolve_now: Notify,
}

impl Sidecar {
    /// Adds the pod's own workers to the fleet. Returns `None` if the proxy is not a sidecar.
    pub async fn start(config: &Arc<Config>, fleet: &Arc<Fleet>) -> Result<Option<Arc<Self>>> {
        let Some(flags) = &config.sidecar else {
            return Ok(None);
        };
        let sidecar = Arc::new(Self {
            config: config.clone(),
            fleet: fleet.clone(),
            pool: flags.pool.as_ref().map(|_| PoolPods::default()),
            nodes: ArcSwapOption::empty(),
            resolve_now: Notify::new(),
        });
        sidecar.add_own_workers().await?;
        Ok(Some(sidecar))
    }

    pub fn flags(&self) -> &SidecarSettings {
        let flags = self.config.sidecar.as_ref();
        flags.expect("a sidecar is started only with these flags")
    }

    async fn add_own_workers(&self) -> Result<()> {
        if let Some(write) = &self.flags().write {
            let nodes = Arc::new(Nodes::resolve(write).await?);
            let earlier = self.nodes.swap(Some(nodes.clone()));
            if earlier.is_some_and(|earlier| earlier != nodes) {
                info!("a node that the MoRI-IO flags name has a new address");
            }
        }
        for index in 0..self.flags().ports {
            let spec = specs::decode(self.flags(), self.nodes.load().as_deref(), index);
            named::ensure(&self.fleet, spec, Origin::Flag)?;
        }
        Ok(())
    }

    /// Follows the nodes' names, and never returns.
    pub async fn follow_nodes(self: Arc<Self>) {
        let Some(write) = &self.flags().write else {
            return pending().await;
        };
        loop {
            sleep(MIN_RESOLVE_PAUSE).await;
            let rest = write.resolve_every.saturating_sub(MIN_RESOLVE_PAUSE);
            let _ = timeout(rest, self.resolve_now.notified()).await;
            if let Err(error) = self.add_own_workers().await {
                warn!("the nodes keep their addresses: {error:#}");
            }
        }
    }

    /// Whether this caller's requests may be prefill legs, and so keep their transfer params.
    pub fn is_another_sidecar(&self, peer: IpAddr) -> bool {
        let is_pod = |pool: &PoolPods| pool.contains(&Host::Ip(peer.to_canonical()));
        networks::contain(&self.flags().trusted_sidecars, peer)
            || self.pool.as_ref().is_some_and(is_pod)
    }

    /// `port` is the sidecar's port that the request came to.
    pub async fn choose(&self, headers: GatewayHeaders, port: u16) -> Result<GatewayChoice, Error> {
        let index = self.decode_index(&headers, port)?;
        let prefill = match &headers.prefill {
            Some(address) => Some(self.prefill_at(address).await?),
            None => None,
        };
        let port = self.flags().first_decode_port + index;
        let is_chosen = |view: &&Arc<WorkerView>| {
            let spec = &view.worker.spec;
            spec.role == Role::Decode && spec.endpoint.port == port
        };
        let snapshot = self.fleet.snapshot();
        let decode = snapshot.views().iter().find(is_chosen).cloned();
        let decode = decode.ok_or_else(crate::routing::planner::no_workers)?;
        Ok(GatewayChoice { prefill, decode })
    }

    /// As in llm-d, only the first port reads the header.
    fn decode_index(&self, headers: &GatewayHeaders, port: u16) -> Result<u16, Error> {
        let flags = self.flags();
        if let Some(index @ 1..) = flags.index_of_port(port) {
            return Ok(index);
        }
        match headers.rank_address()? {
            None => Ok(0),
            Some(named) if flags.pod_address.as_ref() != Some(&named.host) => Err(no_such_rank()),
            Some(named) => flags.index_of_port(named.port).ok_or_else(no_such_rank),
        }
    }

    async fn prefill_at(&self, address: &str) -> Result<Arc<WorkerView>, Error> {
        let tls = self.flags().tls_roles.contains(&Role::Prefill);
        let parsed = Endpoint::parse(address, tls);
        if let Some(pool) = &self.pool {
            pool.until_listed().await?;
            if !matches!(&parsed, Ok(endpoint) if pool.contains(&endpoint.host)) {
                let problem = "is not a pod of the InferencePool";
                return Err(Error::PrefillNotAllowed(problem));
            }
        }
        let endpoint = parsed.map_err(|problem| {
            if is_refused_address(address) {
                Error::PrefillNotAllowed(problem)
            } else {
                Error::PrefillUnusable(problem)
            }
        })?;
        let is_public = matches!(endpoint.host, Host::Ip(ip) if !networks::is_private(ip));
        if is_public && self.flags().only_private_prefill {
            return Err(Error::PrefillNotAllowed(
                "has a public address, and no --inference-pool is named",
            ));
        }
        let spec = specs::prefill(self.flags(), self.nodes.load().as_deref(), endpoint);
        let spec = spec.inspect_err(|_| self.resolve_now.notify_one());
        named::named_prefill(&self.fleet, spec.map_err(Error::PrefillUnusable)?).await
    }
}

/// Tells an address that no worker may have from text that is no address at all.
fn is_refused_address(text: &str) -> bool {
    let address = text.trim_start_matches("http://").parse::<SocketAddr>();
    address.is_ok_and(|address| check_worker_ip(address.ip()).is_err())
}
