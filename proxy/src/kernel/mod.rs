//! Loads the eBPF programs, attaches them and reads their maps. The proxy serves without any.

mod cgroup;
mod pinning;
mod syscalls;
mod traffic;

use std::{net::TcpListener, sync::Arc, time::Duration};

use anyhow::{Context, Result, anyhow, bail};
use aya::{Ebpf, EbpfLoader, maps::Map, programs::Program};
use aya_log::EbpfLogger;
use tracing::{Level, info, warn};

pub(crate) use self::{
    pinning::{Pinning, ShardLoad},
    traffic::{CountedSocket, Traffic, WorkerCounter},
};
use crate::{config::EbpfMode, telemetry::series};

const PINNING: &str = "sk_reuseport";
const ARRIVALS: &str = "socket_filter";
const SENDER: &str = "sock_ops";

/// Everything is detached when this is dropped or the process ends, however it ends.
#[derive(Default)]
pub(crate) struct Kernel {
    programs: Option<Ebpf>,
    pub pinning: Option<Arc<Pinning>>,
    pub traffic: Option<Arc<Traffic>>,
}

impl Kernel {
    /// Must run inside the control thread's runtime, which forwards the programs' log.
    pub fn attach(mode: EbpfMode, listeners: &[TcpListener]) -> Result<Self> {
        for program in [PINNING, ARRIVALS, SENDER] {
            metrics::gauge!(series::EBPF_ATTACHED, "program" => program).set(0);
        }
        let mut kernel = Self::default();
        if mode == EbpfMode::Off {
            return Ok(kernel);
        }
        let misses = match load(listeners.len() as u32) {
            Ok(ebpf) => kernel.attach_each(ebpf, listeners),
            Err(error) => vec![format!("the programs: {}", explain(&error))],
        };
        let misses = misses.join("; ");
        match mode {
            _ if misses.is_empty() => info!("eBPF programs attached"),
            EbpfMode::Require => bail!("--ebpf require: cannot attach {misses}"),
            _ => warn!("serving without some or all of eBPF: cannot attach {misses}"),
        }
        Ok(kernel)
    }

    /// Attaches what it can, and says what it could not.
    fn attach_each(&mut self, mut ebpf: Ebpf, listeners: &[TcpListener]) -> Vec<String> {
        let pinning = Pinning::attach(&mut ebpf, listeners)
            .map(|pinning| self.pinning = Some(Arc::new(pinning)));
        let arrivals =
            Traffic::load(&mut ebpf).map(|traffic| self.traffic = Some(Arc::new(traffic)));
        let sender = match &self.traffic {
            Some(traffic) => traffic.watch_senders(&mut ebpf),
            None => Err(anyhow!("it needs the socket filter")),
        };
        self.programs = Some(ebpf);

        let mut misses = Vec::new();
        for (program, result) in [(PINNING, pinning), (ARRIVALS, arrivals), (SENDER, sender)] {
            match result {
                Ok(()) => metrics::gauge!(series::EBPF_ATTACHED, "program" => program).set(1),
                Err(error) => misses.push(format!("{program}: {}", explain(&error))),
            }
        }
        misses
    }
}

fn load(shards: u32) -> Result<Ebpf> {
    let level = match tracing::enabled!(Level::DEBUG) {
        true => aya_log::Level::Debug,
        false => aya_log::Level::Warn,
    } as u8;
    let mut loader = EbpfLoader::new();
    // The programs use no kernel types, and the kernel's BTF takes megabytes to parse.
    loader
        .btf(None)
        .override_global(aya_log::LEVEL, &level, true);
    for map in pinning::PER_SHARD_MAPS {
        loader.map_max_entries(map, shards);
    }
    let object = aya::include_bytes_aligned!(concat!(
        env!("CARGO_MANIFEST_DIR"),
        "/src/kernel/programs.bpf.o"
    ));
    let mut ebpf = loader.load(object)?;

    // The logger owns its map, so it must be alive before the programs that use the map load.
    let mut logger = EbpfLogger::init(&mut ebpf)?;
    tokio::task::spawn_local(async move {
        loop {
            tokio::time::sleep(Duration::from_millis(500)).await;
            logger.flush();
        }
    });
    Ok(ebpf)
}

fn explain(error: &anyhow::Error) -> String {
    let cause = error.root_cause();
    let denied = cause
        .downcast_ref::<std::io::Error>()
        .is_some_and(|io| io.kind() == std::io::ErrorKind::PermissionDenied);
    match denied {
        true => format!("{cause} (eBPF needs CAP_BPF and CAP_NET_ADMIN)"),
        false => format!("{error:#}"),
    }
}

fn program<'a, P>(ebpf: &'a mut Ebpf, name: &str) -> Result<&'a mut P>
where
    &'a mut P: TryFrom<&'a mut Program, Error = aya::programs::ProgramError>,
{
    let program = ebpf.program_mut(name);
    Ok(program
        .with_context(|| format!("no program {name}"))?
        .try_into()?)
}

fn take_map<M: TryFrom<Map, Error = aya::maps::MapError>>(
    ebpf: &mut Ebpf,
    name: &str,
) -> Result<M> {
    let map = ebpf.take_map(name);
    Ok(map.with_context(|| format!("no map {name}"))?.try_into()?)
}
