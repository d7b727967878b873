//! Puts the parts together. The calling thread becomes the control thread.

use std::{net::SocketAddr, process::ExitCode, rc::Rc, sync::Arc, time::Duration};

use anyhow::{Context, Result};
use rustix::process::{Resource, getrlimit, setrlimit};
use sd_notify::NotifyState;
use tokio::{task::spawn_local, time::timeout};
use tokio_util::sync::CancellationToken;
use tracing::{info, warn};

use crate::{
    config::{Config, EbpfMode},
    control::{
        instance, lifecycle,
        node::Node,
        probes,
        scrape::Exporter,
        signals::Signals,
        takeover::{PortOwnership, TakeoverState},
        traces, upkeep,
    },
    discovery::kubernetes,
    fleet::{Fleet, WorkerSpec},
    kernel::{GuardedPorts, Kernel},
    listen::Ports,
    runtime,
    server::{Credentials, Server, ShardHandle},
    telemetry::{log, series, span::Tracer},
};

/// For the default of `--max-concurrent-requests`. It takes half a megabyte in the kernel.
const PRESIZED_FILES: u64 = 65_536;
const LAST_SPANS_WITHIN: Duration = Duration::from_secs(2);

pub(crate) fn run(config: Config, warnings: &[String]) -> Result<ExitCode> {
    let room = make_room_for_files();
    let _flush = log::init(&config.telemetry);
    // Whatever the log level, no flag is ignored in silence.
    for warning in warnings {
        warn!(target: log::FLAGS, "{warning}");
    }
    if let Err(error) = room {
        warn!("cannot raise the limit on open files: {error}");
    }
    let runtime = runtime::build()?;
    let result = runtime.block_on(serve(Arc::new(config)));
    // A name lookup that hangs must not hold up the exit.
    runtime.shutdown_background();
    result
}

/// Every stream takes two descriptors, and the usual soft limit is 1024.
fn make_room_for_files() -> rustix::io::Result<()> {
    let mut limit = getrlimit(Resource::Nofile);
    limit.current = limit.maximum;
    setrlimit(Resource::Nofile, limit)?;
    // Once there are threads, each doubling of the kernel's table of descriptors stalls the shard
    // for milliseconds. Using a high number now makes it large at once.
    let highest = limit.maximum.unwrap_or(u64::MAX).min(PRESIZED_FILES) - 1;
    let _ = rustix::io::fcntl_dupfd_cloexec(std::io::stderr(), highest as i32);
    Ok(())
}

/// All that can fail comes before the ports are joined, so that a predecessor never notices.
async fn serve(config: Arc<Config>) -> Result<ExitCode> {
    let signals = Signals::listen()?;
    let recorder = series::install()?;
    let credentials = Credentials::read(&config)?;
    let api_server = kubernetes::client(&config).await?;
    let instance = config
        .takeover
        .instance
        .as_deref()
        .map(instance::bind)
        .transpose()?;
    let (title, estate, ports) = obtain_ports(&config).await?;

    let guarded = GuardedPorts {
        discovery: ports.discovery.map(|port| port.address),
        clients: config.xdp.syn_rate.map(|_| ports.clients.address),
    };
    let kernel = Kernel::attach(&config, guarded, estate.xdp)?;
    let fleet = Arc::new(Fleet::new(config.clone(), kernel.traffic.clone()));
    let named = config.workers.named()?.into_iter();
    fleet.populate(
        named
            .map(|worker| WorkerSpec::named(worker, &config.workers))
            .collect(),
        estate.fleet,
    );
    let (tracer, spans) = config.telemetry.enable_trace.then(Tracer::new).unzip();
    let server = Arc::new(Server::new(
        config.clone(),
        fleet.clone(),
        credentials,
        tracer,
    ));
    let start = |index| ShardHandle::start(server.clone(), index, kernel.pinning().cloned());
    let (shards, dials): (Vec<_>, Vec<_>) = (0..config.serving.shards())
        .map(start)
        .collect::<Result<_>>()?;
    let exporter = Rc::new(Exporter::new(server.clone(), kernel, dials, recorder));

    let mut node = Node::new(exporter.clone(), ports, shards);
    let mut title = title.confirm(ports.clients.address)?;
    let steers = node.take_ports(config.serving.ebpf == EbpfMode::Require)?;
    title.announce_switch(steers).await;
    info!(
        "pdproxy {} serves on {} with {} shards; metrics are on {}{}",
        env!("CARGO_PKG_VERSION"),
        ports.clients.address,
        config.serving.shards(),
        ports.metrics.address,
        guarded
            .discovery
            .map(|address| format!("; workers register on {address}"))
            .unwrap_or_default(),
    );
    // After a takeover, this is how systemd learns which process is the service now.
    let _ = sd_notify::notify(&[NotifyState::MainPid(std::process::id()), NotifyState::Ready]);

    api_server.inspect(|client| kubernetes::start(client, &config, &fleet));
    let (collector, exiting) = (
        config.telemetry.otlp_traces_endpoint.clone(),
        CancellationToken::new(),
    );
    let export = spans.map(|spans| spawn_local(traces::export(collector, spans, exiting.clone())));
    spawn_local(fleet.clone().publish_snapshots());
    spawn_local(probes::run(config, fleet, server.upstream()));
    spawn_local(upkeep::run(exporter, guarded));
    if let Some(listener) = instance {
        spawn_local(instance::answer(listener, server));
    }
    let code = lifecycle::run(node, title, signals).await;
    exiting.cancel();
    if let Some(export) = export {
        let _ = timeout(LAST_SPANS_WITHIN, export).await;
    }
    code
}

/// From a predecessor if there is one and `--takeover` allows it, else for being free.
async fn obtain_ports(config: &Config) -> Result<(PortOwnership, TakeoverState, Ports)> {
    let address = config.serving.client_address();
    if config.takeover.enabled
        && let Ok(clients) = address.resolve()
        && let Some((title, estate)) = PortOwnership::inherit(clients)
            .await
            .with_context(|| format!("cannot take over {clients}"))?
    {
        info!(
            "taking over {clients} with {} workers",
            estate.fleet.workers.len()
        );
        let ports = Ports::claim(config, &estate.addresses)?;
        return Ok((title, estate, ports));
    }
    let ports = Ports::claim(config, &[])?;
    let clients: SocketAddr = ports.clients.address;
    let title = PortOwnership::claim(clients)
        .with_context(|| format!("cannot listen for clients on {clients}: port in use"))?;
    Ok((title, TakeoverState::default(), ports))
}
