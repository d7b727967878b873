//! A simulated vLLM or SGLang worker. It pairs legs as each connector does, and records as a violation whatever would
//! hang, kill or corrupt a real engine.

mod api;
mod config;
mod engine;
mod faults;
mod heartbeat;
mod kv;
pub mod model;
mod observed;
pub mod tokenizer;
pub mod zmtp;

use std::{
    io,
    net::SocketAddr,
    rc::Rc,
    sync::{
        Arc, Mutex,
        atomic::{AtomicU64, Ordering::Relaxed},
        mpsc,
    },
    thread::{self, JoinHandle},
    time::{Duration, Instant},
};

use tokio::{
    net::{TcpListener, TcpSocket},
    runtime::{Builder, LocalOptions},
    sync::{Notify, watch},
    task::spawn_local,
};
use tokio_util::sync::CancellationToken;

use self::{
    api::{generate, http, metrics, probe, reply, routes, sequence},
    engine::Engine,
    faults::Faults,
    kv::{consumer, kv_events, kv_format, kv_publisher, peer, post, producer, transfer},
    peer::Peer,
};
pub use self::{
    api::{output, paced, request},
    config::{Mode, Role, SimConfig},
    faults::Fault,
    kv::cache,
    observed::{Leg, Observed},
    request::Api,
};

const RESTART_TIME: Duration = Duration::from_millis(500);
const PORT_FREE_WITHIN: Duration = Duration::from_secs(2);

pub(crate) struct Shared {
    observed: Observed,
    faults: Mutex<Faults>,
    faults_changed: Notify,
    listening: watch::Sender<bool>,
    /// How often a trainer has changed the weights in place.
    training_steps: AtomicU64,
}

/// A worker on a thread of its own. Dropping it kills it.
pub struct Sim {
    pub config: SimConfig,
    shared: Arc<Shared>,
    life: Option<(CancellationToken, JoinHandle<SimConfig>)>,
}

impl Sim {
    pub fn start(config: SimConfig) -> io::Result<Self> {
        let shared = Arc::new(Shared {
            observed: Observed::default(),
            faults: Mutex::new(Faults::new(&config.faults, config.seed)),
            faults_changed: Notify::new(),
            listening: watch::Sender::new(true),
            training_steps: AtomicU64::new(0),
        });
        let mut sim = Self {
            config,
            shared,
            life: None,
        };
        sim.restart()?;
        Ok(sim)
    }

    /// Closes every socket and forgets every block, as the death of a process does.
    pub fn kill(&mut self) {
        if let Some((stop, thread)) = self.life.take() {
            stop.cancel();
            let ended = thread.join();
            assert!(
                ended.is_ok() || thread::panicking(),
                "the simulator panicked"
            );
            // A crash has moved the port.
            if let Some(last) = ended
                .ok()
                .filter(|last| last.earlier_ports.len() > self.config.earlier_ports.len())
            {
                (self.config.handshake_port, self.config.earlier_ports) =
                    (last.handshake_port, last.earlier_ports);
            }
        }
    }

    /// Like [`Self::restart`], but a MoRI-IO worker takes a new handshake port, as it should.
    pub fn restart_at_new_port(&mut self) -> io::Result<()> {
        self.kill();
        self.config.move_handshake_port();
        self.restart()
    }

    /// Starts anew from `self.config`, and returns once the ports are bound.
    pub fn restart(&mut self) -> io::Result<()> {
        self.kill();
        // The proxy orders starts and transfers by the millisecond, and no real worker restarts within one.
        thread::sleep(Duration::from_millis(2));
        let (mut config, shared, stop) = (
            self.config.clone(),
            self.shared.clone(),
            CancellationToken::new(),
        );
        let (report, started) = mpsc::channel();
        let stopped = stop.clone();
        let thread = thread::spawn(move || {
            while !stopped.is_cancelled() {
                let runtime = Builder::new_current_thread()
                    .enable_all()
                    .build_local(LocalOptions::default());
                let life = live(config.clone(), shared.clone(), || drop(report.send(Ok(()))));
                if let Err(error) = runtime.and_then(|runtime| {
                    runtime
                        .block_on(stopped.run_until_cancelled(life))
                        .transpose()
                }) {
                    let _ = report.send(Err(error));
                    break;
                }
                if !stopped.is_cancelled() {
                    thread::sleep(RESTART_TIME);
                    config.move_handshake_port();
                }
            }
            config
        });
        self.life = Some((stop, thread));
        started.recv().map_err(io::Error::other)?
    }

    pub fn observed(&self) -> &Observed {
        &self.shared.observed
    }

    /// Gives it the next version of the weights while it runs, as a trainer does.
    pub fn train(&self) {
        self.shared.training_steps.fetch_add(1, Relaxed);
    }

    /// The fault strikes the next request.
    pub fn fail_once(&self, fault: Fault) {
        self.shared.faults.lock().unwrap().once(fault);
    }

    /// The fault holds, or strikes every request, until [`Self::heal`].
    pub async fn fail(&self, fault: Fault) {
        self.shared.faults.lock().unwrap().set(fault, 1.0);
        self.shared.faults_changed.notify_one();
        if matches!(fault, Fault::Refuse | Fault::Terminate) {
            let _ = self
                .shared
                .listening
                .subscribe()
                .wait_for(|listening| !listening)
                .await;
        }
    }

    /// Ends one lasting fault, and leaves the others.
    pub fn end(&self, fault: Fault) {
        self.shared.faults.lock().unwrap().end(fault);
        self.shared.faults_changed.notify_one();
    }

    pub fn heal(&self) {
        self.shared.faults.lock().unwrap().clear();
        self.shared.faults_changed.notify_one();
    }
}

impl Drop for Sim {
    fn drop(&mut self) {
        self.kill();
    }
}

fn bind(address: SocketAddr) -> io::Result<TcpListener> {
    let socket = if address.is_ipv4() {
        TcpSocket::new_v4()?
    } else {
        TcpSocket::new_v6()?
    };
    socket.set_reuseaddr(true)?;
    let explain =
        |error: io::Error| io::Error::new(error.kind(), format!("cannot bind {address}: {error}"));
    // When another test starts a process, the child holds a copy of every socket until it execs. So
    // a port that this worker has just closed can stay taken for a moment.
    let give_up = Instant::now() + PORT_FREE_WITHIN;
    while let Err(error) = socket.bind(address) {
        if error.kind() != io::ErrorKind::AddrInUse || Instant::now() > give_up {
            return Err(explain(error));
        }
        thread::sleep(Duration::from_millis(10));
    }
    socket.listen(65_535)
}

/// Runs until the engine crashes.
async fn live(config: SimConfig, shared: Arc<Shared>, started: impl FnOnce()) -> io::Result<()> {
    let engine = Rc::new(Engine::new(config, shared)?);
    let config = &engine.config;
    for rank in config.ranks() {
        let listeners = Peer::of(config).notify_addresses(rank).map(bind);
        post::listen(&engine, rank, listeners.collect::<io::Result<_>>()?);
    }
    let listener = bind(config.address())?;
    if matches!(config.mode, Mode::Mooncake | Mode::Sglang) && config.role == Role::Prefill {
        spawn_local(http::serve_bootstrap(
            engine.clone(),
            bind((config.host, config.handshake_port).into())?,
        ));
    }
    if let Some(proxy) = config
        .register
        .filter(|_| config.mode.is_moriio() && config.ranks().start == 0)
    {
        spawn_local(heartbeat::beat(engine.clone(), proxy));
    }
    started();
    tokio::select! {
        result = http::serve(engine.clone(), listener) => result,
        () = engine.crashed.notified() => Ok(()),
    }
}
