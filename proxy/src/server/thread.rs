//! Runs a shard on a thread of its own. The control thread gives it listeners, and takes them away
//! again in a takeover.

use std::{net::TcpListener, rc::Rc, sync::Arc, time::Duration};

use anyhow::Result;
use tokio::{
    sync::{mpsc, oneshot},
    time::{MissedTickBehavior, interval},
};
use tokio_util::sync::CancellationToken;

use super::{Server, Shard, http::connection};
use crate::{
    kernel::{self, Pinning, ShardLoad},
    observe::SharedMetrics,
    util::supervisor,
};

/// A listener to accept from until told to stop.
struct Listening {
    listener: TcpListener,
    stop: CancellationToken,
    /// Dropped once the listener has been emptied and closed.
    _done: oneshot::Sender<()>,
}

/// The control thread's end of a shard.
pub(crate) struct ShardHandle {
    listeners: mpsc::UnboundedSender<Listening>,
}

impl ShardHandle {
    /// Returns once the shard can serve, together with the metrics that it will write.
    pub fn start(
        server: Arc<Server>,
        index: u32,
        pinning: Option<Arc<Pinning>>,
    ) -> Result<(Self, SharedMetrics)> {
        let metrics = SharedMetrics::default();
        let reader = metrics.clone();
        // The channel gets one message for each client address when the process takes the ports.
        let (listeners, inbox) = mpsc::unbounded_channel();
        let main = async move || {
            kernel::shorten_time_slice();
            let load = pinning.map(|pinning| ShardLoad::new(pinning, index));
            run(Shard::new(server, metrics, load), inbox).await
        };
        supervisor::spawn_thread(&format!("shard-{index}"), format!("shard {index}"), main)?;
        Ok((Self { listeners }, reader))
    }

    /// The shard accepts until `stop` is cancelled. The result is ready once the shard has then
    /// emptied and closed the listener.
    pub fn accept_from(
        &self,
        listener: TcpListener,
        stop: CancellationToken,
    ) -> oneshot::Receiver<()> {
        let (done, closed) = oneshot::channel();
        let _ = self.listeners.send(Listening {
            listener,
            stop,
            _done: done,
        });
        closed
    }
}

/// Never returns. The thread ends with the process, so that no request is dropped half-way.
async fn run(shard: Rc<Shard>, mut inbox: mpsc::UnboundedReceiver<Listening>) {
    let mut reloads = shard.server.reloads.subscribe();
    let mut seconds = interval(Duration::from_secs(1));
    seconds.set_missed_tick_behavior(MissedTickBehavior::Delay);
    loop {
        tokio::select! {
            Some(listening) = inbox.recv() => {
                supervisor::spawn("a client listener", listen(shard.clone(), listening));
            }
            Ok(()) = reloads.changed() => shard.reconfigure(),
            _ = seconds.tick() => shard.tick(),
        }
    }
}

async fn listen(shard: Rc<Shard>, listening: Listening) {
    match tokio::net::TcpListener::from_std(listening.listener) {
        Ok(listener) => connection::accept(&shard, listener, &listening.stop).await,
        Err(error) => supervisor::fail("a shard", format_args!("cannot listen: {error}")),
    }
}
