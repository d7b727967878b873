//! Opens and closes this process's listeners, and points the eBPF programs at them.
//!
//! A process closes them when a successor takes over, and opens them again if the successor dies.

use std::{cell::RefCell, net::TcpListener, rc::Rc, sync::Arc};

use anyhow::Result;
use futures_util::future::join_all;
use tokio_util::sync::{CancellationToken, DropGuard};
use tracing::warn;

use super::{scrape::Exporter, takeover::TakeoverState};
use crate::{
    discovery,
    kernel::{Kernel, XdpLink},
    listen::Ports,
    server::{Server, ShardHandle},
    supervisor,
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
    control_ports: Option<DropGuard>,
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
            control_ports: None,
        }
    }

    /// Listens on each port that is not open yet, and attaches this process's eBPF programs.
    /// Returns whether the kernel now sends every new client connection to this process.
    pub fn take_ports(&mut self, needs_ebpf: bool) -> Result<bool> {
        let server = self.server.clone();
        // The client port is opened last, because clients start to arrive as soon as it is.
        if self.control_ports.is_none() {
            let scrapes = self.ports.metrics.listen()?;
            let stop = CancellationToken::new();
            supervisor::spawn(
                "the metrics listener",
                self.exporter
                    .clone()
                    .serve(tokio::net::TcpListener::from_std(scrapes)?, stop.clone()),
            );
            if let Some(port) = self.ports.discovery {
                let registrations = tokio::net::TcpListener::from_std(port.listen()?)?;
                let discovery =
                    discovery::serve(registrations, server.config.clone(), server.fleet.clone());
                supervisor::spawn(
                    "the registration listener",
                    stop.clone().run_until_cancelled_owned(discovery),
                );
            }
            self.control_ports = Some(stop.drop_guard());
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
            .map_or(Ok(()), |guard| guard.install_program());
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

    /// Closes the XDP link, once this process will not serve again. Otherwise the link would keep a
    /// dead successor's program on the interface, and the next process could not attach its own.
    pub fn release_xdp(&self) {
        self.kernel.borrow_mut().guard = None;
    }

    /// Closes the discovery and metrics ports. Workers reconnect to the successor, so this process
    /// stops expiring them.
    pub fn close_control_ports(&mut self) {
        self.server.fleet.set_receives_heartbeats(false);
        self.control_ports = None;
    }

    /// Returns once the connections that were queued have been accepted.
    pub async fn close_client_port(&mut self) {
        self.client_listeners.clear();
        join_all(self.shards.iter_mut().map(ShardHandle::stop_accepting)).await;
    }

    pub fn takeover_state(&self) -> Result<TakeoverState> {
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
