//! Signals, and the wait for open streams and clean-ups before the process ends.

use std::{io, process::ExitCode};

use tokio::{
    signal::unix::{Signal, SignalKind, signal},
    time::sleep,
};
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

/// Listeners stay open meanwhile, so that probes are told 503 rather than refused.
pub(crate) async fn drain(server: &Server, signals: &mut Signals) -> ExitCode {
    server.terminate();
    let work = &server.handoffs.work;
    info!(
        "shutting down: waiting for {} requests and clean-ups",
        work.len()
    );
    work.close();
    tokio::select! {
        () = work.wait() => ExitCode::SUCCESS,
        () = sleep(server.config.deadlines.drain) => {
            warn!("--drain-timeout-secs has passed: cutting {} requests and clean-ups", work.len());
            ExitCode::SUCCESS
        }
        () = signals.next() => {
            warn!("second signal: cutting {} requests and clean-ups", work.len());
            ExitCode::FAILURE
        }
    }
}
