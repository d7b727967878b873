//! A shard: one thread with its own runtime, listener and upstream connections.

use std::{net::TcpListener, rc::Rc, sync::Arc, thread, time::Duration};

use anyhow::{Context, Result};
use tokio::{
    runtime::{Builder, LocalOptions},
    task::spawn_local,
    time::{MissedTickBehavior, interval},
};

use super::{Server, connection};
use crate::{
    handoff::Handoff,
    kernel::{Pinning, ShardLoad},
    listen,
    telemetry::{GapReader, GapRecorder},
};

pub(super) struct Shard {
    pub server: Arc<Server>,
    pub handoff: Rc<Handoff>,
    load: Option<ShardLoad>,
}

/// Returns once the shard can serve, with the means to read its gaps between events.
pub(crate) fn start(
    server: Arc<Server>,
    index: u32,
    listener: TcpListener,
    pinning: Option<Arc<Pinning>>,
) -> Result<GapReader> {
    let gaps = Arc::new(GapRecorder::default());
    let reader = GapReader::new(gaps.clone());
    let (report, started) = std::sync::mpsc::sync_channel(1);
    let run = move || {
        let runtime = Builder::new_current_thread()
            .enable_all()
            .build_local(LocalOptions::default())?;
        runtime.block_on(async {
            let listener = tokio::net::TcpListener::from_std(listener)?;
            let handoff = Handoff::new(
                server.config.clone(),
                server.fleet.clone(),
                server.handoffs.clone(),
                server.upstream(),
                gaps,
            );
            let load = pinning.map(|pinning| ShardLoad::new(pinning, index));
            let shard = Rc::new(Shard {
                server,
                handoff: Rc::new(handoff),
                load,
            });
            let _ = report.send(());
            spawn_local(tend(shard.clone()));
            accept_forever(shard, listener).await;
            std::io::Result::Ok(())
        })
    };
    let thread = thread::Builder::new()
        .name(format!("shard-{index}"))
        .spawn(run)?;
    if started.recv().is_err() {
        let ended = thread
            .join()
            .ok()
            .context("a shard panicked as it started")?;
        ended.context("cannot start a shard")?;
    }
    Ok(reader)
}

async fn accept_forever(shard: Rc<Shard>, listener: tokio::net::TcpListener) {
    loop {
        let (stream, peer) = listen::accept(&listener).await;
        let open = OpenConnection::new(shard.clone());
        spawn_local(async move { connection::serve(&open.0, stream, peer.ip()).await });
    }
}

async fn tend(shard: Rc<Shard>) {
    let mut seconds = interval(Duration::from_secs(1));
    seconds.set_missed_tick_behavior(MissedTickBehavior::Delay);
    loop {
        seconds.tick().await;
        shard.handoff.second_passed();
        shard.load.iter().for_each(ShardLoad::reconcile);
    }
}

/// Counts towards the shard's load in the kernel until dropped.
struct OpenConnection(Rc<Shard>);

impl OpenConnection {
    fn new(shard: Rc<Shard>) -> Self {
        shard.load.iter().for_each(ShardLoad::accepted);
        Self(shard)
    }
}

impl Drop for OpenConnection {
    fn drop(&mut self) {
        self.0.load.iter().for_each(ShardLoad::closed);
    }
}
