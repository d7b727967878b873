//! Starts the thread that exchanges hints. The control thread cannot do this job, because building
//! a large snapshot would hold the hints up for milliseconds.

use std::{
    net::{SocketAddr, TcpListener},
    rc::Rc,
    sync::Arc,
};

use anyhow::Result;
use tokio::sync::mpsc;
use tokio_util::sync::CancellationToken;
use tracing::warn;

use super::{
    addresses, inbound::Receiver, outbound, publisher, signature::PeerKey, state::HintState,
};
use crate::{fleet::Fleet, kernel, observe::series, request, util::supervisor};

type Listening = (TcpListener, CancellationToken);

/// The control thread's end of the peers' thread.
pub(crate) struct PeersHandle {
    /// The channel gets one message each time that the process takes the ports.
    listeners: mpsc::UnboundedSender<Listening>,
}

impl PeersHandle {
    /// Hints are sent from now on, and received once [`Self::accept_from`] has been called.
    pub fn start(
        address: SocketAddr,
        fleet: Arc<Fleet>,
        shared: Arc<request::Shared>,
    ) -> Result<Self> {
        let key = fleet
            .config()
            .peers
            .key_file
            .as_deref()
            .map(PeerKey::read)
            .transpose()?;
        for name in [
            series::HINTS_SENT,
            series::HINTS_RECEIVED,
            series::HINTS_DROPPED,
        ] {
            metrics::counter!(name).increment(0);
        }
        let changes = shared.planner.router.subscribe();
        let loads = fleet.registry.watch_loads();
        let (listeners, inbox) = mpsc::unbounded_channel();
        let main = async move || {
            kernel::shorten_time_slice();
            let state = Rc::new(HintState::new(address, key, fleet, shared));
            let receiver = Rc::new(Receiver::new(state.clone()));

            tokio::select! {
                () = publisher::run(&state, changes, loads) => {}
                () = addresses::follow(&state) => {}
                () = outbound::run(state.clone()) => {}
                () = accept(receiver, inbox) => {}
            }
        };
        supervisor::spawn_thread("peers", "the exchange of hints".into(), main)?;
        Ok(Self { listeners })
    }

    /// Once `stop` is cancelled, the listener and the connections that it accepted are closed. The
    /// peers then connect again, and reach the process that has the port by then.
    pub fn accept_from(&self, listener: TcpListener, stop: CancellationToken) {
        let _ = self.listeners.send((listener, stop));
    }
}

async fn accept(receiver: Rc<Receiver>, mut inbox: mpsc::UnboundedReceiver<Listening>) {
    while let Some((listener, stop)) = inbox.recv().await {
        match tokio::net::TcpListener::from_std(listener) {
            Ok(listener) => {
                let accept = receiver.clone().accept(listener);
                stop.run_until_cancelled(accept).await;
            }
            Err(error) => warn!("cannot receive hints: {error}"),
        }
    }
    // The handle is dropped only as the process exits, which is no failure.
    std::future::pending().await
}
