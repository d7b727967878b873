//! Starts the proxy: builds each part, starts the shards and the background tasks, and opens the
//! ports.
//!
//! The calling thread becomes the control thread, and stays here until the process exits.

use std::{
    env,
    process::{self, ExitCode},
    rc::Rc,
    sync::Arc,
    thread,
    time::Duration,
};

use anyhow::{Context, Result};
use rustix::process::{Resource, getrlimit, setrlimit};
use sd_notify::NotifyState;
use tokio::signal::unix::{SignalKind, signal};
use tokio_util::task::TaskTracker;
use tracing::{info, warn};

use super::{
    instance::{self, SuccessorName},
    lifecycle,
    node::Node,
    readiness, reconfigure,
    reload::{self, FileSet},
    signals::Signals,
    state, upkeep,
};
use crate::{
    cluster::{
        hints::PeersHandle,
        state::State,
        state_file::StateFile,
        takeover::{Daemon, Identity, PortOwnership, Siblings, TakeoverState},
    },
    config::{Config, EbpfMode},
    discovery::kubernetes::{self, ApiServer},
    fleet::{Fleet, WorkerSpec, publish_snapshots, rebuild},
    kernel::{self, GuardedPorts, Kernel},
    listen::{self, Ports},
    observe::{
        export::{Exporter, TenantTotals, traces::TraceExport},
        log, series,
    },
    probe::health,
    routing::kv_events,
    scheduler::Tenants,
    server::{Credentials, RouterRoutes, Routes, Server, ShardHandle},
    sidecar::{Sidecar, SidecarRoutes},
    upstream::connect::spare_sockets,
    util::{runtime, supervisor},
};

/// The size to which the table of file descriptors is grown at the start. This covers the default
/// `--max-concurrent-requests`, and takes half a megabyte in the kernel.
const PRESIZED_FILES: u64 = 65_536;
const EXIT_WITHIN: Duration = Duration::from_secs(2);

pub(crate) fn run(config: Config, warnings: &[String]) -> Result<ExitCode> {
    let file_limit = raise_file_limit();
    kernel::map_large_allocations();
    spare_sockets::refill();
    let _flush = log::init(&config.telemetry);
    // These are logged at every level, so that no flag is ignored in silence.
    for warning in warnings {
        warn!(target: log::FLAGS, "{warning}");
    }
    if let Err(error) = file_limit {
        warn!("cannot raise the limit on open files: {error}");
    }
    let runtime = runtime::build()?;
    let result = runtime.block_on(async {
        tokio::select! {
            biased;
            () = supervisor::failure() => Ok(ExitCode::FAILURE),
            result = serve(Arc::new(config)) => result,
        }
    });
    // A name lookup that hangs must not hold up the exit.
    runtime.shutdown_background();
    exit_soon(matches!(result, Ok(code) if code == ExitCode::SUCCESS));
    result
}

/// The last lines of the log, and an error's message, block for as long as nobody reads them.
fn exit_soon(has_succeeded: bool) {
    let _ = thread::Builder::new().spawn(move || {
        thread::sleep(EXIT_WITHIN);
        process::exit((!has_succeeded).into());
    });
}

/// Every stream takes two descriptors, and the usual soft limit is 1024.
fn raise_file_limit() -> rustix::io::Result<()> {
    let mut limit = getrlimit(Resource::Nofile);
    limit.current = limit.maximum;
    setrlimit(Resource::Nofile, limit)?;
    // Once there are threads, each doubling of the kernel's table of descriptors stalls a shard for
    // milliseconds. Using a high descriptor now grows the table in one step.
    let highest = limit.maximum.unwrap_or(u64::MAX).min(PRESIZED_FILES) - 1;
    let _ = rustix::io::fcntl_dupfd_cloexec(std::io::stderr(), highest as i32);
    Ok(())
}

/// Everything that can fail is done before listening starts, so a failed start does not disturb the
/// process that is being replaced.
async fn serve(config: Arc<Config>) -> Result<ExitCode> {
    let mut signals = Signals::listen()?;
    // From here on, SIGHUP no longer ends the process.
    let hangups = signal(SignalKind::hangup())?;
    let recorder = series::install()?;
    let files = FileSet::all(&config);
    let (credentials, tenants) = (Credentials::read(&config)?, Tenants::read(&config)?);
    let traces = TraceExport::start(&config.telemetry)?;
    let api_server = ApiServer::find(&config).await?;
    let state_file = config
        .files
        .state_file
        .as_deref()
        .map(StateFile::open)
        .transpose()?;
    let instance_name = config.takeover.instance.as_deref();
    let instance = instance_name.map(instance::bind).transpose()?;
    let (mut ownership, inherited, ports) = obtain_ports(&config, api_server.as_ref()).await?;

    let guarded = GuardedPorts {
        discovery: ports.discovery.map(|port| port.address),
        clients: config
            .xdp
            .syn_rate
            .map_or(Vec::new(), |_| ports.client_addresses()),
    };
    let kernel = Kernel::attach(&config, &guarded, inherited.xdp)?;
    let fleet = Arc::new(Fleet::new(config.clone(), kernel.traffic.clone()));
    // A running process knows more than its file.
    let is_takeover = !inherited.addresses.is_empty();
    let mut saved = state_file
        .as_ref()
        .filter(|_| !is_takeover)
        .map_or(Ok(State::default()), StateFile::read)?;
    let (saved_totals, old_weights) = (saved.totals.take(), inherited.fleet.group_weights.clone());
    saved.restore(&fleet);
    inherited
        .fleet
        .populate(&fleet, WorkerSpec::all_named(&config)?);
    if inherited.is_ready {
        reconfigure::check_groups(&config, &old_weights, &fleet)?;
    }
    let sidecar = Sidecar::start(&config, &fleet).await?;
    let routes: Arc<dyn Routes> = match &sidecar {
        Some(sidecar) => Arc::new(SidecarRoutes(sidecar.clone())),
        None => Arc::new(RouterRoutes),
    };
    rebuild(&fleet);
    let tracer = traces.as_ref().map(TraceExport::tracer);
    let server = Arc::new(Server::new(
        config.clone(),
        fleet.clone(),
        credentials,
        tenants,
        tracer,
        routes,
    ));
    let start = |index| ShardHandle::start(server.clone(), index, kernel.pinning().cloned());
    let (shards, shard_metrics): (Vec<_>, Vec<_>) = (0..config.serving.shards())
        .map(start)
        .collect::<Result<_>>()?;
    let totals = TenantTotals::new(&server)?;
    if let Some((totals, saved)) = totals.as_ref().zip(saved_totals)
        && let Err(error) = totals.restore(saved)
    {
        warn!("the tenants' counters start at 0: {error}");
    }
    let exporter = Rc::new(Exporter::new(
        server.clone(),
        totals.clone(),
        kernel,
        shard_metrics,
        recorder,
    ));

    kv_events::start(server.clone())?;
    let peer_address = ports.peers.map(|port| port.address);
    let shared = server.shared.clone();
    let start = |address| PeersHandle::start(address, fleet.clone(), shared);
    let peers = peer_address.map(start).transpose()?;

    // Until the ports are ours, no worker expires and the Lease is left to the predecessor.
    fleet.registry.set_receives_heartbeats(false);
    let pod_listings = TaskTracker::new();
    if let Some(api_server) = &api_server {
        kubernetes::start(api_server, &fleet, &pod_listings, peer_address);
    }
    pod_listings.close();
    if let Some(sidecar) = sidecar {
        api_server.inspect(|api_server| kubernetes::watch_pool(api_server, &sidecar, &fleet));
        supervisor::spawn_forever("the resolver of nodes", sidecar.follow_nodes());
    }
    supervisor::spawn_forever("the snapshot publisher", publish_snapshots(fleet.clone()));
    supervisor::spawn_forever("the prober", health::run(fleet, server.upstream()));
    if inherited.is_ready && !config.takeover.wait.is_zero() {
        tokio::select! {
            ready = readiness::wait(&server, &ownership, &pod_listings) => ready?,
            () = signals.next() => return Ok(ExitCode::SUCCESS),
        }
    }

    let siblings = Siblings::start(server.clone())?;
    siblings.add(inherited.siblings).await;
    let mut node = Node::new(exporter.clone(), ports.clone(), shards, peers, siblings);
    match ownership.inherit_router().await {
        Ok(Some((record, totals))) => node.inherit(record, totals),
        Ok(None) => {}
        Err(error) => warn!("the prefix index and the sessions start empty: {error:#}"),
    }
    let mut ownership = ownership.confirm()?;
    if let Some(file) = state_file {
        // The totals must have left the file before a scrape can show higher ones.
        file.save_fleet(&server.fleet).await?;
        server.state_file.get_or_init(|| file);
        supervisor::spawn_forever("the writer of the state", state::keep_saved(server.clone()));
    }
    if let Some(totals) = totals.clone() {
        supervisor::spawn_forever(
            "the sharer of totals",
            state::keep_shared(server.clone(), totals),
        );
    }
    let steers = node.take_ports(config.serving.ebpf == EbpfMode::Require)?;
    let has_same_address = inherited.addresses.first() == Some(&ports.clients[0].address);
    ownership
        .announce_switch(
            steers && has_same_address,
            config.takeover.instance.clone(),
            node.siblings.own_id,
        )
        .await;
    info!(
        "pdproxy {} serves on {} with {} shards; metrics are on {}{}",
        env!("CARGO_PKG_VERSION"),
        listen::describe(&ports.clients),
        config.serving.shards(),
        listen::describe(&ports.metrics),
        guarded
            .discovery
            .map(|address| format!("; workers register on {address}"))
            .unwrap_or_default(),
    );
    // After a takeover, this is how systemd learns which process is the service now.
    let _ = sd_notify::notify(&[NotifyState::MainPid(process::id()), NotifyState::Ready]);

    supervisor::spawn_forever("the upkeep task", upkeep::run(exporter, guarded));
    supervisor::spawn_forever("the reloader", reload::run(files, hangups, server.clone()));
    let successor = SuccessorName::default();
    if let Some(listener) = instance {
        let answers = instance::answer(listener, server.clone(), successor.clone());
        supervisor::spawn_forever("the instance socket", answers);
    }
    let siblings = node.siblings.clone();
    let code = lifecycle::run(node, ownership, signals, successor).await;
    siblings.until_heard().await;
    if let Some(traces) = traces {
        traces.finish().await;
    }
    if let Err(error) = state::save_at_exit(&server, totals).await {
        warn!("the last changes are lost: {error:#}");
    }
    code
}

/// Takes the ports over from a running pdproxy if `--takeover` allows that. Otherwise they must be
/// free.
async fn obtain_ports(
    config: &Config,
    api_server: Option<&ApiServer>,
) -> Result<(PortOwnership, TakeoverState, Ports)> {
    let flags = &config.kubernetes;
    let daemon = match (api_server, &flags.fleet, &flags.node_name) {
        (Some(api), Some(fleet), Some(node)) => {
            Some(Daemon::new(&api.url, api.namespace(), fleet, node))
        }
        _ => None,
    };
    let mut identity = Identity {
        clients: listen::client_addresses(config)?,
        daemon,
    };
    let clients = identity.clients[0];
    if config.takeover.enabled
        && let Some((ownership, inherited)) = PortOwnership::inherit(&identity)
            .await
            .with_context(|| format!("cannot take over {clients}"))?
    {
        info!(
            "taking over {clients} with {} workers",
            inherited.fleet.workers.len()
        );
        let ports = Ports::claim(config, &inherited.addresses)?;
        return Ok((ownership, inherited, ports));
    }
    let ports = Ports::claim(config, &[])?;
    // The kernel has now chosen any port that was given as 0.
    identity.clients = ports.client_addresses();
    // A sidecar is replaced with its container, so it offers no takeover.
    if config.sidecar.is_some() {
        identity.clients.clear();
    }
    let ownership = PortOwnership::claim(&identity)?;
    Ok((ownership, TakeoverState::default(), ports))
}
