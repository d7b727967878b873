//! A process's life: it owns the ports until it is told to stop or is replaced, then drains.

use std::{future::pending, process::ExitCode, time::Duration};

use anyhow::Result;
use tokio::time::{Instant, sleep, sleep_until};
use tracing::{info, warn};

use super::{
    node::Node,
    signals::Signals,
    takeover::{Channel, PortOwnership, Successor, TakeoverOutcome},
};
use crate::timer::NEVER;

/// After a switch, time for handshakes that were under way to reach our queue.
const HANDSHAKES: Duration = Duration::from_millis(200);
/// Time for an earlier owner to listen again before we stop.
const HAND_BACK: Duration = Duration::from_millis(500);

struct Lifecycle {
    node: Node,
    signals: Signals,
    /// When the drain that a signal began runs out of time.
    stop_by: Option<Instant>,
}

enum Next {
    Own(PortOwnership),
    /// With no successor, an earlier owner is taking the ports back.
    StepDown(Option<Successor>),
    Exit(ExitCode),
}

pub(crate) async fn run(node: Node, title: PortOwnership, signals: Signals) -> Result<ExitCode> {
    let mut life = Lifecycle {
        node,
        signals,
        stop_by: None,
    };
    let mut next = Next::Own(title);
    loop {
        next = match next {
            Next::Own(title) => life.own(title).await?,
            Next::StepDown(successor) => life.step_down(successor).await?,
            Next::Exit(code) => return Ok(code),
        };
    }
}

impl Lifecycle {
    /// After a signal the listeners stay open, so that probes are told 503 rather than refused.
    async fn own(&mut self, mut title: PortOwnership) -> Result<Next> {
        let server = self.node.server.clone();
        loop {
            tokio::select! {
                // An offer is seen through, as the suitor goes ahead even if a signal comes meanwhile.
                suitor = title.next_suitor() => {
                    if let Some(successor) = self.offer(&title, suitor).await? {
                        return Ok(Next::StepDown(Some(successor)));
                    }
                }
                () = self.signals.next() => {
                    if let Some(exit) = self.signalled() {
                        return Ok(exit);
                    }
                    if title.has_standby() {
                        return Ok(Next::StepDown(None));
                    }
                    server.terminate();
                }
                () = server.until_no_work(), if self.stop_by.is_some() => return Ok(Next::Exit(ExitCode::SUCCESS)),
                () = sleep_until(self.stop_by.unwrap_or_else(|| Instant::now() + NEVER)) => return Ok(self.out_of_time()),
            }
        }
    }

    async fn offer(&mut self, title: &PortOwnership, suitor: Channel) -> Result<Option<Successor>> {
        self.node.server.set_fleet_offered(true);
        let offer = async { title.offer(suitor, self.node.estate()?).await };
        match offer.await {
            Ok(successor) => Ok(Some(successor)),
            Err(error) => {
                warn!("a takeover failed, so this process goes on serving: {error:#}");
                // It may have got as far as attaching its own programs.
                self.resume().map(|()| None)
            }
        }
    }

    /// `--ebpf require` is for starting. It is not worth the streams that are open now.
    fn resume(&mut self) -> Result<()> {
        self.node.take_ports(false)?;
        self.node.server.set_replaced(false);
        self.node.server.set_fleet_offered(false);
        Ok(())
    }

    /// Serves what is open while another process takes what is new.
    async fn step_down(&mut self, successor: Option<Successor>) -> Result<Next> {
        let (server, clients) = (self.node.server.clone(), self.node.ports.clients.address);
        info!(
            "another process has the ports: draining {} requests and clean-ups",
            server.exchanges.work.len()
        );
        server.set_replaced(true);
        server.set_fleet_offered(true);
        self.node.leave_side_ports();
        let began = Instant::now();
        let mut leave_by = self
            .stop_by
            .unwrap_or(began + server.config.deadlines.drain);
        let listen_until = began
            + if successor.is_some() {
                HANDSHAKES
            } else {
                HAND_BACK
            };

        // A process that was told to stop will not take the ports back.
        let successor = successor.filter(|_| self.stop_by.is_none());
        let mut steers = successor.as_ref().is_some_and(|successor| successor.steers);
        let mut reclaim =
            successor.map(|successor| Box::pin(PortOwnership::outlast(clients, successor.channel)));
        loop {
            if reclaim.is_none() {
                self.node.leave_xdp();
            }
            let lingers = server.config.takeover.linger && self.stop_by.is_none();
            let node = &mut self.node;
            let drain = async {
                // While the successor steers, our listeners get nothing, and if it dies they get
                // everything with no gap.
                match (steers, lingers) {
                    (true, true) => pending().await,
                    (true, false) => server.until_quiet().await,
                    (false, _) => {}
                }
                sleep_until(listen_until).await;
                node.leave_client_port().await;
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
                succession = reclaimed => match succession {
                    TakeoverOutcome::Ours(title) => {
                        warn!("the process that took over has ended, so this one serves again");
                        return self.resume().map(|()| Next::Own(title));
                    }
                    // The new owner may have no program to keep connections off our listeners.
                    TakeoverOutcome::Anothers(owner) => {
                        (reclaim, steers) = (Some(Box::pin(PortOwnership::outlast(clients, owner))), false);
                    }
                },
                () = drain => return Ok(Next::Exit(ExitCode::SUCCESS)),
                () = sleep_until(leave_by), if !lingers => return Ok(self.out_of_time()),
                () = self.signals.next() => {
                    if let Some(exit) = self.signalled() {
                        return Ok(exit);
                    }
                    (reclaim, steers) = (None, false);
                    leave_by = self.stop_by.filter(|_| lingers).unwrap_or(leave_by);
                }
            }
        }
    }

    /// The first signal starts the clock, and the second ends the process.
    fn signalled(&mut self) -> Option<Next> {
        let server = &self.node.server;
        let open = server.exchanges.work.len();
        if self
            .stop_by
            .replace(Instant::now() + server.config.deadlines.drain)
            .is_some()
        {
            warn!("second signal: cutting {open} requests and clean-ups");
            return Some(Next::Exit(ExitCode::FAILURE));
        }
        info!("shutting down: waiting for {open} requests and clean-ups");
        None
    }

    fn out_of_time(&self) -> Next {
        let open = self.node.server.exchanges.work.len();
        warn!("--drain-timeout-secs has passed: cutting {open} requests and clean-ups");
        Next::Exit(ExitCode::SUCCESS)
    }
}
