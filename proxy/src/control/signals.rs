//! Listens for SIGTERM and SIGINT. Both ask the process to shut down. SIGHUP has it read its keys
//! and certificates again.

use std::{io, sync::Arc};

use tokio::signal::unix::{Signal, SignalKind, signal};
use tokio::task::spawn_blocking;
use tracing::{info, warn};

use crate::server::Server;

pub(crate) struct Signals([Signal; 2]);

impl Signals {
    pub fn listen() -> io::Result<Self> {
        Ok(Self([
            signal(SignalKind::terminate())?,
            signal(SignalKind::interrupt())?,
        ]))
    }

    pub async fn next(&mut self) {
        let [terminate, interrupt] = &mut self.0;
        tokio::select! {
            _ = terminate.recv() => {}
            _ = interrupt.recv() => {}
        }
    }
}

/// From this call on, SIGHUP no longer ends the process.
pub(crate) fn listen_for_hangups() -> io::Result<Signal> {
    signal(SignalKind::hangup())
}

pub(crate) async fn reload_on_hangup(mut hangups: Signal, server: Arc<Server>) {
    while hangups.recv().await.is_some() {
        let server = server.clone();
        let reloaded = spawn_blocking(move || server.credentials.reload(&server.config.access));
        match reloaded.await.unwrap_or_else(|panic| Err(panic.into())) {
            Ok(()) => info!("SIGHUP: the keys and certificates were read again"),
            Err(error) => warn!("SIGHUP: the keys and certificates stay as they were: {error:#}"),
        }
    }
}
