//! This process's hold on the node's ports, which it can let go of and take up again.

use std::{cell::RefCell, net::TcpListener, rc::Rc, sync::Arc};

use anyhow::Result;
use futures_util::future::join_all;
use tokio::task::spawn_local;
use tokio_util::sync::{CancellationToken, DropGuard};
use tracing::warn;

use super::{scrape::Exporter, takeover::TakeoverState};
use crate::{
    discovery,
    kernel::{Kernel, XdpLink},
    listen::Ports,
    server::{Server, ShardHandle},
};

pub(crate) struct Node {
    pub server: Arc<Server>,
    pub ports: Ports,
    kernel: Rc<RefCell<Kernel>>,
    exporter: Rc<Exporter>,
    shards: Vec<ShardHandle>,
    /// Duplicates of the shards' listeners, to attach the reuseport program through.
    client_listeners: Vec<TcpListener>,
    /// Dropping this closes the discovery and metrics ports.
    side_ports: Option<DropGuard>,
}

impl Node {
    pub fn new(exporter: Rc<Exporter>, ports: Ports, shards: Vec<ShardHandle>) -> Self {
        let (server, kernel) = (exporter.server.clone(), exporter.kernel.clone());
        Self {
            server,
            ports,
            kernel,
            exporter,
            shards,
            client_listeners: Vec::new(),
            side_ports: None,
        }
    }

    /// Joins whichever ports it is not on, and draws new connections to itself. Returns whether the
    /// kernel sends it all of them.
    pub fn take_ports(&mut self, needs_ebpf: bool) -> Result<bool> {
        let server = self.server.clone();
        // The client port comes last, as joining it is the switch.
        if self.side_ports.is_none() {
            let scrapes = self.ports.metrics.listen()?;
            let stop = CancellationToken::new();
            spawn_local(
                self.exporter
                    .clone()
                    .serve(tokio::net::TcpListener::from_std(scrapes)?, stop.clone()),
            );
            if let Some(port) = self.ports.discovery {
                let registrations = tokio::net::TcpListener::from_std(port.listen()?)?;
                let discovery =
                    discovery::serve(registrations, server.config.clone(), server.fleet.clone());
                spawn_local(stop.clone().run_until_cancelled_owned(discovery));
            }
            self.side_ports = Some(stop.drop_guard());
            server.fleet.set_receives_heartbeats(true);
        }
        if self.client_listeners.is_empty() {
            for shard in &mut self.shards {
                let listener = self.ports.clients.listen()?;
                self.client_listeners.push(listener.try_clone()?);
                shard.accept_from(listener);
            }
        }

        let mut kernel = self.kernel.borrow_mut();
        let guarded = kernel
            .guard
            .as_ref()
            .map_or(Ok(()), |guard| guard.assert_program());
        let steered = kernel
            .steer_to(&self.client_listeners)
            .and_then(|steered| guarded.map(|()| steered));
        match steered {
            Err(error) if !needs_ebpf => {
                warn!("serving without some of eBPF: {error:#}");
                Ok(false)
            }
            steered => steered,
        }
    }

    /// For a process that will not serve again. Its hold on the link would keep a dead successor's
    /// program on the interface, and the next one's off it.
    pub fn leave_xdp(&self) {
        self.kernel.borrow_mut().guard = None;
    }

    /// Workers then reconnect to the successor. None expires here meanwhile.
    pub fn leave_side_ports(&mut self) {
        self.server.fleet.set_receives_heartbeats(false);
        self.side_ports = None;
    }

    /// Returns once the connections that were queued have been accepted.
    pub async fn leave_client_port(&mut self) {
        self.client_listeners.clear();
        join_all(self.shards.iter_mut().map(ShardHandle::stop_accepting)).await;
    }

    pub fn estate(&self) -> Result<TakeoverState> {
        let kernel = self.kernel.borrow();
        let xdp = kernel.guard.as_ref().map(|guard| {
            let XdpLink {
                interface,
                descriptor,
            } = guard.link();
            descriptor.try_clone().map(|descriptor| XdpLink {
                interface: *interface,
                descriptor,
            })
        });
        Ok(TakeoverState {
            fleet: self.server.fleet.record(),
            addresses: self.ports.addresses(),
            xdp: xdp.transpose()?,
        })
    }
}
