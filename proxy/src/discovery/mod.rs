//! Finds workers and adds them to the fleet.
//!
//! This file accepts the ZMQ heartbeats with which workers register themselves. The `kubernetes`
//! module finds workers through the API server instead.

mod connection;
pub(crate) mod frames;
pub(crate) mod kubernetes;
mod nodes;
pub(crate) mod registration;

use std::{cell::RefCell, collections::HashSet, net::IpAddr, rc::Rc, sync::Arc};

use tokio::{net::TcpListener, sync::Semaphore, task::JoinSet};
use tracing::warn;

use self::frames::Violation;
pub(crate) use self::registration::Invalid;
use crate::{fleet::Fleet, listen, net::networks, observe::series};

/// How many refusals are remembered, so that each is logged once. Past this, new ones are only
/// counted.
const MAX_REMEMBERED: usize = 1024;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, thiserror::Error)]
enum RegistrationRefusal {
    #[error("the address is outside --discovery-allow: add its network there if it is a worker")]
    NotAllowed,
    #[error("too many registration connections are open (twice --max-workers)")]
    TooManyConnections,
    #[error("there are --max-workers already")]
    TooManyWorkers,
    #[error("{0}")]
    Protocol(Violation),
    #[error("{0}")]
    Invalid(#[from] Invalid),
}

impl RegistrationRefusal {
    fn label(self) -> &'static str {
        match self {
            Self::NotAllowed => "not_allowed",
            Self::TooManyConnections => "too_many_connections",
            Self::TooManyWorkers => "too_many_workers",
            Self::Protocol(_) => "protocol",
            Self::Invalid(_) => "invalid",
        }
    }
}

struct Registrar {
    fleet: Arc<Fleet>,
    logged: RefCell<HashSet<(IpAddr, RegistrationRefusal)>>,
}

/// Accepts registrations until the future is dropped, which also closes the workers' connections.
pub(crate) async fn serve(listener: TcpListener, fleet: Arc<Fleet>) {
    let config = fleet.config();
    let permits = Arc::new(Semaphore::new(2 * config.limits.max_workers as usize));
    let registrar = Rc::new(Registrar {
        fleet,
        logged: RefCell::default(),
    });
    let mut connections = JoinSet::new();
    loop {
        let (stream, peer) = listen::accept(&listener).await;
        while connections.try_join_next().is_some() {}
        let peer = peer.ip().to_canonical();
        if !networks::contain(&config.workers.discovery_allow, peer) {
            registrar.fleet.registry.note_refused_registration(peer);
            registrar.refuse(peer, RegistrationRefusal::NotAllowed);
            continue;
        }
        let Ok(permit) = permits.clone().try_acquire_owned() else {
            registrar.refuse(peer, RegistrationRefusal::TooManyConnections);
            continue;
        };
        let registrar = registrar.clone();
        connections.spawn_local(async move {
            let received =
                connection::receive(stream, |payload| match registrar.register(payload) {
                    Ok(()) => metrics::counter!(series::REGISTRATIONS).increment(1),
                    Err(refusal) => registrar.refuse(peer, refusal),
                });
            if let Err(violation) = received.await {
                registrar.refuse(peer, RegistrationRefusal::Protocol(violation));
            }
            drop(permit);
        });
    }
}

impl Registrar {
    fn register(&self, payload: &[u8]) -> Result<(), RegistrationRefusal> {
        let config = &self.fleet.config();
        let parsed = registration::parse(payload, &config.workers, config.access.worker_tls)?;
        let nodes = nodes::find(&parsed.spec, &self.fleet)?;
        let servers = nodes::api_servers(parsed.spec, nodes, &config.workers)?;
        self.fleet
            .registry
            .register_instance(servers, parsed.lifetime)
            .map_err(|_| RegistrationRefusal::TooManyWorkers)
    }

    fn refuse(&self, peer: IpAddr, refusal: RegistrationRefusal) {
        metrics::counter!(series::REGISTRATIONS_REJECTED, "reason" => refusal.label()).increment(1);
        let mut logged = self.logged.borrow_mut();
        if logged.len() < MAX_REMEMBERED && logged.insert((peer, refusal)) {
            warn!("refused a registration from {peer}: {refusal}");
        }
    }
}
