//! Finds workers by their ZMQ heartbeats, and tells the fleet. `kubernetes` has the other ways.

pub(crate) mod frames;
mod gate;
pub(crate) mod kubernetes;
mod nodes;
pub(crate) mod registration;

use std::{cell::RefCell, collections::HashSet, net::IpAddr, rc::Rc, sync::Arc};

use tokio::{net::TcpListener, sync::Semaphore, task::JoinSet};
use tracing::warn;

use self::{frames::Violation, registration::Invalid};
use crate::{config::Config, fleet::Fleet, listen, telemetry::series};

/// Refusals remembered so as to log each once. Past this many, new ones are only counted.
const MAX_REMEMBERED: usize = 1024;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, thiserror::Error)]
enum Refusal {
    #[error("the address is outside --discovery-allow")]
    NotAllowed,
    #[error("too many registration connections are open (twice --max-workers)")]
    TooManyConnections,
    #[error("there are --max-workers already")]
    TooManyWorkers,
    #[error("{0}")]
    Protocol(Violation),
    #[error("{0}")]
    Invalid(Invalid),
}

impl Refusal {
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
    config: Arc<Config>,
    fleet: Arc<Fleet>,
    logged: RefCell<HashSet<(IpAddr, Refusal)>>,
}

/// Takes registrations until dropped, which also closes the workers' connections.
pub(crate) async fn serve(listener: TcpListener, config: Arc<Config>, fleet: Arc<Fleet>) {
    let seats = Arc::new(Semaphore::new(2 * config.limits.max_workers as usize));
    let registrar = Rc::new(Registrar {
        config,
        fleet,
        logged: RefCell::default(),
    });
    let mut connections = JoinSet::new();
    loop {
        let (stream, peer) = listen::accept(&listener).await;
        while connections.try_join_next().is_some() {}
        let peer = peer.ip().to_canonical();
        if !registrar
            .config
            .workers
            .discovery_allow
            .iter()
            .any(|network| network.contains(&peer))
        {
            registrar.refuse(peer, Refusal::NotAllowed);
            continue;
        }
        let Ok(seat) = seats.clone().try_acquire_owned() else {
            registrar.refuse(peer, Refusal::TooManyConnections);
            continue;
        };
        let registrar = registrar.clone();
        connections.spawn_local(async move {
            let heard = gate::receive(stream, |payload| match registrar.register(payload) {
                Ok(()) => metrics::counter!(series::REGISTRATIONS).increment(1),
                Err(refusal) => registrar.refuse(peer, refusal),
            });
            if let Err(violation) = heard.await {
                registrar.refuse(peer, Refusal::Protocol(violation));
            }
            drop(seat);
        });
    }
}

impl Registrar {
    fn register(&self, payload: &[u8]) -> Result<(), Refusal> {
        let flags = &self.config.workers;
        let heard = registration::parse(payload, flags, self.config.access.worker_tls)
            .map_err(Refusal::Invalid)?;
        let servers = nodes::spread(heard.spec, flags).map_err(Refusal::Invalid)?;
        servers
            .into_iter()
            .try_for_each(|spec| self.fleet.register(spec, heard.lifetime))
            .map_err(|_| Refusal::TooManyWorkers)
    }

    fn refuse(&self, peer: IpAddr, refusal: Refusal) {
        metrics::counter!(series::REGISTRATIONS_REJECTED, "reason" => refusal.label()).increment(1);
        let mut logged = self.logged.borrow_mut();
        if logged.len() < MAX_REMEMBERED && logged.insert((peer, refusal)) {
            warn!("refused a registration from {peer}: {refusal}");
        }
    }
}
