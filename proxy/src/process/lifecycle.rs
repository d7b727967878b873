//! Runs the process from the moment that it serves until it exits.
//!
//! The process serves until a signal tells it to stop or a successor takes over its ports. It then
//! drains, which means that it finishes the requests that are open. If the successor dies during
//! the drain, this process takes the ports back.

use std::{future::pending, net::SocketAddr, process::ExitCode, time::Duration};

use anyhow::Result;
use tokio::time::{Instant, sleep, sleep_until};
use tracing::{info, warn};

use super::{instance::SuccessorName, node::Node, signals::Signals};
use crate::{
    cluster::takeover::{Identity, PortOwnership, Requester, Successor, TakeoverOutcome},
    util::{NEVER, supervisor},
};

/// How long to keep listening after a takeover, so that TCP handshakes under way can complete.
const HANDSHAKE_GRACE: Duration = Duration::from_millis(200);
/// How long to keep listening while an earlier owner opens its listeners again.
const HAND_BACK_GRACE: Duration = Duration::from_millis(500);

struct Lifecycle {
    node: Node,
    identity: Identity,
    successor_name: SuccessorName,
    signals: Signals,
    /// The deadline of the drain, once a signal has started one.
    stop_by: Option<Instant>,
}

enum Next {
    Serve(PortOwnership),
    /// With no successor, an earlier owner is taking the ports back.
    StepDown(Option<Successor>),
    Exit(ExitCode),
}

pub(crate) async fn run(
    node: Node,
    ownership: PortOwnership,
    signals: Signals,
    successor_name: SuccessorName,
) -> Result<ExitCode> {
    let mut lifecycle = Lifecycle {
        node,
        identity: ownership.identity().clone(),
        successor_name,
        signals,
        stop_by: None,
    };
    let mut next = Next::Serve(ownership);
    loop {
        next = match next {
            Next::Serve(ownership) => lifecycle.serve(ownership).await?,
            Next::StepDown(successor) => lifecycle.step_down(successor).await?,
            Next::Exit(code) => return Ok(code),
        };
    }
}

impl Lifecycle {
    /// Serves as the owner of the ports. After a signal the listeners stay open, so that probes get
    /// a 503 rather than a refused connection.
    async fn serve(&mut self, mut ownership: PortOwnership) -> Result<Next> {
        let server = self.node.server.clone();
        loop {
            tokio::select! {
                // Once begun, an offer is finished even if a signal arrives, because the other
                // process goes ahead regardless.
                requester = ownership.next_takeover_request() => {
                    if let Some(successor) = self.offer(&ownership, requester).await? {
                        return Ok(Next::StepDown(Some(successor)));
                    }
                }
                () = self.signals.next() => {
                    if let Some(exit) = self.on_signal() {
                        return Ok(exit);
                    }
                    if ownership.has_standby() {
                        return Ok(Next::StepDown(None));
                    }
                    server.terminate();
                }
                () = server.until_no_work(), if self.stop_by.is_some() => return Ok(Next::Exit(ExitCode::SUCCESS)),
                () = sleep_until(self.stop_by.unwrap_or_else(|| Instant::now() + NEVER)) => return Ok(self.on_drain_timeout()),
            }
        }
    }

    async fn offer(
        &mut self,
        ownership: &PortOwnership,
        requester: Requester,
    ) -> Result<Option<Successor>> {
        self.node.server.set_fleet_offered(true);
        let offer = async {
            let (state, router) = (self.node.takeover_state()?, || self.node.router_record());
            ownership.offer(requester, state, router).await
        };
        match offer.await {
            Ok(successor) => {
                // The successor has legs of its own by the time that it hands the ports back.
                let (siblings, id) = (self.node.siblings.clone(), successor.sibling);
                supervisor::spawn("the watch of a sibling", async move {
                    siblings.add(vec![id]).await
                });
                Ok(Some(successor))
            }
            Err(error) => {
                warn!("a takeover failed, so this process goes on serving: {error:#}");
                // The other process may already have attached its eBPF programs, so ours are
                // attached again.
                self.resume().map(|()| None)
            }
        }
    }

    /// Takes the ports back. `--ebpf require` is not enforced here, because exiting would cut the
    /// open streams.
    fn resume(&mut self) -> Result<()> {
        self.node.take_ports(false)?;
        self.successor_name.take();
        self.node.server.set_replaced(false);
        self.node.server.set_fleet_offered(false);
        Ok(())
    }

    /// Finishes the open requests while another process accepts the new connections.
    async fn step_down(&mut self, successor: Option<Successor>) -> Result<Next> {
        let (server, identity) = (self.node.server.clone(), self.identity.clone());
        info!(
            "another process has the ports: draining {} requests and clean-ups",
            server.shared.work.len()
        );
        let name = successor
            .as_ref()
            .and_then(|successor| successor.instance.clone());
        self.successor_name.replace(name);
        server.set_replaced(true);
        server.set_fleet_offered(true);
        self.node.siblings.has_served.set(true);
        self.node.close_control_ports();
        let began = Instant::now();
        let drain_time = server.config().deadlines.drain;
        let mut exit_by = self.stop_by.unwrap_or(began + drain_time);
        let listen_until = match successor {
            Some(_) => began + HANDSHAKE_GRACE,
            None => began + HAND_BACK_GRACE,
        };

        // A process that was told to stop will not take the ports back.
        let successor = successor.filter(|_| self.stop_by.is_none());
        let mut kept = match &successor {
            Some(successor) => self.addresses_to_keep(successor),
            None => Vec::new(),
        };
        let wait_for_release = |owner| Box::pin(PortOwnership::wait_for_release(&identity, owner));
        let mut reclaim = successor.map(|successor| wait_for_release(successor.channel));
        loop {
            if reclaim.is_none() {
                self.node.release_xdp();
            }
            let lingers = server.config().takeover.linger && self.stop_by.is_none();
            let node = &mut self.node;
            let drain = async {
                sleep_until(listen_until).await;
                node.close_client_ports(&kept).await;
                match (kept.is_empty(), lingers) {
                    (false, true) => pending().await,
                    (false, false) => server.until_quiet().await,
                    (true, _) => {}
                }
                node.close_client_ports(&[]).await;
                server.until_quiet().await;
                sleep(if lingers { NEVER } else { Duration::ZERO }).await;
            };
            let reclaimed = async {
                match &mut reclaim {
                    Some(reclaim) => reclaim.await,
                    None => pending().await,
                }
            };
            tokio::select! {
                biased;
                outcome = reclaimed => match outcome {
                    TakeoverOutcome::Reclaimed(ownership) => {
                        warn!("the process that took over has ended, so this one serves again");
                        return self.resume().map(|()| Next::Serve(ownership));
                    }
                    // The new owner may have no program to keep connections off our listeners.
                    TakeoverOutcome::PassedOn(owner) => {
                        reclaim = Some(wait_for_release(owner));
                        kept.clear();
                    }
                },
                () = drain => return Ok(Next::Exit(ExitCode::SUCCESS)),
                () = sleep_until(exit_by), if !lingers => return Ok(self.on_drain_timeout()),
                () = self.signals.next() => {
                    if let Some(exit) = self.on_signal() {
                        return Ok(exit);
                    }
                    reclaim = None;
                    kept.clear();
                    exit_by = self.stop_by.filter(|_| lingers).unwrap_or(exit_by);
                }
            }
        }
    }

    /// The client addresses on which to go on listening after a takeover.
    fn addresses_to_keep(&self, successor: &Successor) -> Vec<SocketAddr> {
        let mut addresses = self.identity.clients.clone();
        addresses.retain(|address| {
            if successor.clients.contains(address) {
                // While the successor's eBPF program steers connections, our listeners get none. They
                // stay open so that they take over with no gap if the successor dies.
                successor.steers && *address == self.identity.clients[0]
            } else {
                // Nobody else serves this address, and clients may be sent to it until we are stopped.
                self.node.server.config().takeover.linger
            }
        });
        addresses
    }

    /// The first signal starts the drain, and the second ends the process at once.
    fn on_signal(&mut self) -> Option<Next> {
        let server = &self.node.server;
        let open = server.shared.work.len();
        let deadline = Instant::now() + server.config().deadlines.drain;
        if self.stop_by.replace(deadline).is_some() {
            warn!("second signal: cutting {open} requests and clean-ups");
            return Some(Next::Exit(ExitCode::FAILURE));
        }
        info!("shutting down: waiting for {open} requests and clean-ups");
        None
    }

    fn on_drain_timeout(&self) -> Next {
        let open = self.node.server.shared.work.len();
        warn!("--drain-timeout-secs has passed: cutting {open} requests and clean-ups");
        Next::Exit(ExitCode::SUCCESS)
    }
}
