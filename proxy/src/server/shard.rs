//! A shard: one thread with its own runtime, listener and upstream connections.

use std::{net::TcpListener, rc::Rc, sync::Arc, thread, time::Duration};

use anyhow::{Context, Result};
use tokio::{
    sync::{mpsc, oneshot},
    task::spawn_local,
    time::{MissedTickBehavior, interval},
};
use tokio_util::{sync::CancellationToken, task::task_tracker::TaskTrackerToken};

use super::{Server, connection};
use crate::{
    handoff::Handoff,
    kernel::{self, Pinning, ShardLoad},
    listen, runtime, supervisor,
    telemetry::{ShardMetrics, SharedMetrics},
};

pub(super) struct Shard {
    pub server: Arc<Server>,
    pub handoff: Rc<Handoff>,
    load: Option<ShardLoad>,
}

/// A listener to accept from until told to stop.
struct Assignment {
    listener: TcpListener,
    stop: CancellationToken,
    /// Dropped once the listener has been emptied and closed.
    _done: oneshot::Sender<()>,
}

/// The control thread's end of a shard.
pub(crate) struct ShardHandle {
    assignments: mpsc::UnboundedSender<Assignment>,
    current: Option<(CancellationToken, oneshot::Receiver<()>)>,
}

impl ShardHandle {
    /// Returns once the shard can serve, with the means to read what it measures.
    pub fn start(
        server: Arc<Server>,
        index: u32,
        pinning: Option<Arc<Pinning>>,
    ) -> Result<(Self, SharedMetrics)> {
        let dials = SharedMetrics::default();
        let reader = dials.clone();
        // It holds one assignment for each time that the process has taken the ports.
        let (assignments, inbox) = mpsc::unbounded_channel();
        let (report, started) = std::sync::mpsc::sync_channel(1);
        let run = move || {
            kernel::shorten_time_slice();
            let Ok(runtime) = runtime::build().map_err(|error| report.send(Err(error))) else {
                return;
            };
            let _ = report.send(Ok(()));
            let load = pinning.map(|pinning| ShardLoad::new(pinning, index));
            let serve = async { Shard::new(server, dials, load).run(inbox).await };
            runtime.block_on(supervisor::run_forever(format!("shard {index}"), serve));
        };
        thread::Builder::new()
            .name(format!("shard-{index}"))
            .spawn(run)?;
        started.recv()?.context("cannot start a shard")?;
        Ok((
            Self {
                assignments,
                current: None,
            },
            reader,
        ))
    }

    pub fn accept_from(&mut self, listener: TcpListener) {
        let (stop, (done, stopped)) = (CancellationToken::new(), oneshot::channel());
        self.current = Some((stop.clone(), stopped));
        let _ = self.assignments.send(Assignment {
            listener,
            stop,
            _done: done,
        });
    }

    pub async fn stop_accepting(&mut self) {
        if let Some((stop, stopped)) = &mut self.current {
            stop.cancel();
            let _ = stopped.await;
        }
        self.current = None;
    }
}

impl Shard {
    fn new(server: Arc<Server>, dials: SharedMetrics, load: Option<ShardLoad>) -> Rc<Self> {
        let (config, fleet, shared) = (
            server.config.clone(),
            server.fleet.clone(),
            server.handoffs.clone(),
        );
        let handoff = Rc::new(Handoff::new(
            config,
            fleet,
            shared,
            server.upstream(),
            ShardMetrics::new(dials),
        ));
        Rc::new(Self {
            server,
            handoff,
            load,
        })
    }

    /// Never returns: the thread ends with the process, so that no request is dropped half-way.
    async fn run(self: Rc<Self>, mut inbox: mpsc::UnboundedReceiver<Assignment>) {
        let mut seconds = interval(Duration::from_secs(1));
        seconds.set_missed_tick_behavior(MissedTickBehavior::Delay);
        loop {
            tokio::select! {
                Some(assignment) = inbox.recv() => supervisor::spawn("a client listener", self.clone().accept(assignment)),
                _ = seconds.tick() => {
                    self.handoff.second_passed();
                    self.load.iter().for_each(ShardLoad::reconcile);
                }
            }
        }
    }

    async fn accept(self: Rc<Self>, assignment: Assignment) {
        let Assignment {
            listener,
            stop,
            _done,
        } = assignment;
        let listener = match tokio::net::TcpListener::from_std(listener) {
            Ok(listener) => listener,
            Err(error) => {
                return supervisor::fail("a shard", format_args!("cannot listen: {error}"));
            }
        };
        listen::accept_until(listener, &stop, |stream, peer| {
            let open = OpenConnection::new(self.clone());
            spawn_local(async move {
                let io = connection::serve(&open.shard, stream, peer.ip()).await;
                drop(open);
                if let Some(io) = io {
                    Box::pin(connection::linger(io)).await;
                }
            });
        })
        .await;
    }
}

/// Counts towards the shard's load in the kernel, and holds up a takeover's drain, until dropped.
struct OpenConnection {
    shard: Rc<Shard>,
    _counted: TaskTrackerToken,
}

impl OpenConnection {
    fn new(shard: Rc<Shard>) -> Self {
        shard.load.iter().for_each(ShardLoad::accepted);
        Self {
            _counted: shard.server.connections.token(),
            shard,
        }
    }
}

impl Drop for OpenConnection {
    fn drop(&mut self) {
        self.shard.load.iter().for_each(ShardLoad::closed);
    }
}

#[cfg(test)]
mod tests {
    use std::io::{Read, Write};

    use pdproxy_testkit::{
        harness::worker,
        sim::{Mode, Role, Sim},
    };

    use super::*;
    use crate::{config::Config, fleet::Fleet, server::Credentials};

    /// Those of a shard that relays one stream, whose tokens come one by one.
    fn allocations(tokens: usize) -> u64 {
        let sim = Sim::start(worker(Role::Regular, Mode::NixlPull, "--step-ms 1")).unwrap();
        let (fleet, config) = (
            Arc::new(Fleet::example("", 0, 1)),
            Arc::new(Config::for_plain_workers("")),
        );
        fleet.add_example(&sim.config.address().to_string(), 1);
        let server = Server::new(
            config.clone(),
            fleet,
            Credentials::read(&config).unwrap(),
            None,
        );
        let shard = Shard::new(Arc::new(server), SharedMetrics::default(), None);

        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let mut client = std::net::TcpStream::connect(listener.local_addr().unwrap()).unwrap();
        let body = format!(r#"{{"prompt":"hello","max_tokens":{tokens},"stream":true}}"#);
        write!(client, "POST /v1/completions HTTP/1.1\r\nconnection: close\r\ncontent-length: {}\r\n\r\n{body}", body.len()).unwrap();
        let reader = thread::spawn(move || std::io::read_to_string(client.take(1 << 20)).unwrap());
        let (stream, peer) = listener.accept().unwrap();
        stream.set_nonblocking(true).unwrap();

        let runtime = runtime::build().unwrap();
        let serve =
            async { drop(connection::serve(&shard, stream.try_into().unwrap(), peer.ip()).await) };
        let counted = allocation_counter::measure(|| runtime.block_on(serve));
        assert_eq!(reader.join().unwrap().matches("data: ").count(), tokens + 1);
        counted.count_total
    }

    #[test]
    fn relaying_an_event_allocates_nothing() {
        // A buffer may grow once or twice if events pile up.
        let (short, long) = (allocations(10), allocations(1010));
        assert!(short > 0 && long < short + 20, "{short} and {long}");
    }
}
