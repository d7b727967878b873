//! Puts the parts together. The calling thread becomes the control thread.

use std::{cell::RefCell, process::ExitCode, rc::Rc, sync::Arc, time::Duration};

use anyhow::Result;
use rustix::process::{Resource, getrlimit, setrlimit};
use tokio::{
    net::TcpListener,
    runtime::{Builder, LocalOptions},
    task::spawn_local,
    time::sleep,
};
use tracing::{info, warn};

use crate::{
    config::Config,
    control::{
        drain::{Signals, drain},
        probes,
        scrape::Exporter,
    },
    discovery,
    fleet::Fleet,
    kernel::Kernel,
    listen::Port,
    server::{self, Credentials, Server},
    telemetry::series,
};

pub(crate) fn run(config: Config) -> Result<ExitCode> {
    raise_file_limit();
    let runtime = Builder::new_current_thread()
        .enable_all()
        .build_local(LocalOptions::default())?;
    let result = runtime.block_on(serve(Arc::new(config)));
    // A name lookup that hangs must not hold up the exit.
    runtime.shutdown_background();
    result
}

/// Every stream takes two descriptors, and the usual soft limit is 1024.
fn raise_file_limit() {
    let mut limit = getrlimit(Resource::Nofile);
    limit.current = limit.maximum;
    if let Err(error) = setrlimit(Resource::Nofile, limit) {
        warn!("cannot raise the limit on open files: {error}");
    }
}

async fn serve(config: Arc<Config>) -> Result<ExitCode> {
    let mut signals = Signals::listen()?;
    let recorder = series::install()?;
    let credentials = Credentials::read(&config)?;

    // One after another, so that two flags that name the same port collide too.
    let clients = Port::claim("clients", &config.serving.client_address())?;
    let listeners = (0..config.serving.shards())
        .map(|_| clients.listen())
        .collect::<Result<Vec<_>>>()?;
    let workers = Port::claim(
        "worker registrations",
        &config.workers.vllm_discovery_address,
    )?;
    let registrations = TcpListener::from_std(workers.listen()?)?;
    let metrics = Port::claim("metrics", &config.serving.metrics_address())?;
    let scrapes = TcpListener::from_std(metrics.listen()?)?;

    let kernel = Kernel::attach(config.serving.ebpf, &listeners)?;
    let fleet = Arc::new(Fleet::new(config.clone(), kernel.traffic.clone()));
    let server = Arc::new(Server::new(config.clone(), fleet.clone(), credentials));
    let start = |(index, listener)| {
        server::start_shard(server.clone(), index, listener, kernel.pinning.clone())
    };
    let gaps = (0..)
        .zip(listeners)
        .map(start)
        .collect::<Result<Vec<_>>>()?;
    info!(
        "pdproxy {} serves on {} with {} shards; workers register on {}; metrics are on {}",
        env!("CARGO_PKG_VERSION"),
        clients.address,
        gaps.len(),
        workers.address,
        metrics.address,
    );

    let exporter = Rc::new(Exporter {
        server: server.clone(),
        recorder,
        pinning: kernel.pinning.clone(),
        gaps: RefCell::new(gaps),
    });
    spawn_local(exporter.clone().serve(scrapes));
    spawn_local(discovery::serve(
        registrations,
        config.clone(),
        fleet.clone(),
    ));
    spawn_local(probes::run(config, fleet.clone(), server.upstream()));
    spawn_local(async move {
        loop {
            sleep(Duration::from_millis(500)).await;
            fleet.expire();
            exporter.upkeep();
        }
    });

    signals.next().await;
    Ok(drain(&server, &mut signals).await)
}
