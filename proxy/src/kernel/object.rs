//! Opens the compiled eBPF object that the binary embeds, and finds its programs and maps.

use std::{io, time::Duration};

use anyhow::{Context, Result, bail};
use aya::{
    Ebpf, EbpfLoader,
    maps::{Map, MapError},
    programs::{Program, ProgramError},
};
use aya_log::EbpfLogger;

use crate::util::supervisor;

// The names by which metrics and messages refer to the programs.
pub(super) const PINNING: &str = "sk_reuseport";
pub(super) const ARRIVALS: &str = "socket_filter";
pub(super) const SENDER: &str = "sock_ops";
pub(super) const GUARD: &str = "xdp";
pub(super) const REDIRECT: &str = "sk_msg";

pub(super) const PER_SHARD_MAPS: [&str; 3] = ["LISTENERS", "PINNED", "RELEASED"];

/// The kernel allocates these in full, which takes megabytes.
fn large_maps_of(program: &str) -> &'static [&'static str] {
    match program {
        GUARD => &["SOURCES"],
        REDIRECT => &["LEGS", "RECEIVERS", "SENDERS", "BUDGETS"],
        _ => &[],
    }
}

/// Creates the maps, with no room for the `unused` programs. Each program is loaded by whoever attaches it.
fn open(shards: u32, unused: &[&str]) -> Result<Ebpf> {
    let mut loader = EbpfLoader::new();
    // The programs use no kernel types, and the kernel's BTF takes megabytes to parse.
    loader.btf(None);
    for map in PER_SHARD_MAPS {
        loader.map_max_entries(map, shards);
    }
    for map in unused.iter().flat_map(|&program| large_maps_of(program)) {
        loader.map_max_entries(map, 1);
    }
    let object = aya::include_bytes_aligned!(concat!(
        env!("CARGO_MANIFEST_DIR"),
        "/src/kernel/programs.bpf.o"
    ));
    Ok(loader.load(object)?)
}

/// Opens the object, and forwards the programs' log to ours.
pub(super) fn load(shards: u32, unused: &[&str]) -> Result<Ebpf> {
    let mut ebpf = open(shards, unused)?;
    // The logger owns its map, so it must be alive before the programs that use the map load.
    let mut logger = EbpfLogger::init(&mut ebpf)?;
    supervisor::spawn_forever("the eBPF log reader", async move {
        loop {
            tokio::time::sleep(Duration::from_millis(500)).await;
            logger.flush();
        }
    });
    Ok(ebpf)
}

/// Loads each program to see whether the verifier accepts it, and attaches none. Redirecting has a check of its own.
pub(crate) fn trial_load() -> Result<[(&'static str, Result<()>); 4]> {
    let ebpf = &mut open(1, &[GUARD, REDIRECT])?;
    let programs = [
        (PINNING, "pin_connection"),
        (ARRIVALS, "count_arrivals"),
        (SENDER, "watch_sender"),
        (GUARD, "guard_node"),
    ];
    Ok(programs.map(|(label, name)| (label, load_program(ebpf, name))))
}

pub(super) fn load_program(ebpf: &mut Ebpf, name: &str) -> Result<()> {
    match ebpf.program_mut(name) {
        Some(Program::SkReuseport(program)) => program.load()?,
        Some(Program::SocketFilter(program)) => program.load()?,
        Some(Program::SockOps(program)) => program.load()?,
        Some(Program::Xdp(program)) => program.load()?,
        _ => bail!("no program {name}"),
    }
    Ok(())
}

/// Describes a failure to load. EPERM means a missing capability. Any other error is shown in full,
/// with the verifier's log.
pub(crate) fn explain(error: &anyhow::Error) -> String {
    let cause = error.root_cause();
    match cause.downcast_ref().and_then(io::Error::raw_os_error) {
        Some(libc::EPERM) => format!("{cause} (eBPF needs CAP_BPF and CAP_NET_ADMIN)"),
        _ => format!("{error:#}"),
    }
}

pub(super) fn program<'a, P>(ebpf: &'a mut Ebpf, name: &str) -> Result<&'a mut P>
where
    &'a mut P: TryFrom<&'a mut Program, Error = ProgramError>,
{
    let program = ebpf.program_mut(name);
    let program = program.with_context(|| format!("no program {name}"))?;
    Ok(program.try_into()?)
}

pub(super) fn take_map<M: TryFrom<Map, Error = MapError>>(
    ebpf: &mut Ebpf,
    name: &str,
) -> Result<M> {
    let map = ebpf.take_map(name);
    Ok(map.with_context(|| format!("no map {name}"))?.try_into()?)
}
