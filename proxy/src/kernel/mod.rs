//! Loads the eBPF programs, attaches them and reads their maps. The proxy serves without any.

pub(crate) mod cgroup;
mod guard;
pub(crate) mod interfaces;
mod object;
mod pinning;
mod syscalls;
mod traffic;

use std::{net::TcpListener, sync::Arc};

use anyhow::{Context, Result, bail, ensure};
use aya::Ebpf;
use tracing::{info, warn};

pub(crate) use self::{
    guard::{Guard, GuardedPorts, XdpLink},
    object::{explain, trial_load},
    pinning::{Pinning, ShardLoad},
    syscalls::shorten_time_slice,
    traffic::{CountedSocket, Traffic, WorkerCounter},
};
use self::{
    object::{program, take_map},
    pinning::Steering,
};
use crate::{
    config::{Config, EbpfMode},
    telemetry::series,
};

const PINNING: &str = "sk_reuseport";
const ARRIVALS: &str = "socket_filter";
const SENDER: &str = "sock_ops";
const GUARD: &str = "xdp";

/// Everything is detached when this is dropped or the process ends, however it ends.
#[derive(Default)]
pub(crate) struct Kernel {
    programs: Option<Ebpf>,
    steering: Option<Steering>,
    pub traffic: Option<Arc<Traffic>>,
    pub guard: Option<Guard>,
}

/// The programs that could not be attached, and why.
#[derive(Default)]
struct Misses(Vec<String>);

impl Misses {
    fn note<T>(&mut self, program: &'static str, result: Result<T>) -> Option<T> {
        set_attached(program, result.is_ok());
        result
            .map_err(|error| self.0.push(format!("{program}: {}", explain(&error))))
            .ok()
    }
}

fn set_attached(program: &'static str, attached: bool) {
    metrics::gauge!(series::EBPF_ATTACHED, "program" => program).set(u8::from(attached));
}

impl Kernel {
    /// Does all that can fail before any port is joined. Must run inside the control thread's
    /// runtime, which forwards the programs' log.
    pub fn attach(
        config: &Config,
        ports: GuardedPorts,
        inherited: Option<XdpLink>,
    ) -> Result<Self> {
        let mode = config.serving.ebpf;
        let interface = config.xdp.interface.as_ref().map(|name| {
            ensure!(
                mode != EbpfMode::Off,
                "--xdp-interface cannot work with --ebpf off"
            );
            let found = interfaces::list()?
                .into_iter()
                .find(|interface| interface.name == *name);
            found.with_context(|| format!("--xdp-interface: there is no interface {name}"))
        });
        let interface = interface.transpose()?;
        for program in [PINNING, ARRIVALS, SENDER]
            .into_iter()
            .chain(interface.as_ref().map(|_| GUARD))
        {
            set_attached(program, false);
        }
        let (mut kernel, mut misses) = (Self::default(), Misses::default());
        if mode == EbpfMode::Off {
            return Ok(kernel);
        }

        match object::load(config.serving.shards(), interface.is_some()) {
            Err(error) => misses.0.push(format!("the programs: {}", explain(&error))),
            Ok(mut ebpf) => {
                kernel.steering = misses.note(PINNING, Steering::load(&mut ebpf));
                kernel.traffic = misses.note(ARRIVALS, Traffic::load(&mut ebpf).map(Arc::new));
                if let Some(traffic) = &kernel.traffic {
                    misses.note(SENDER, traffic.watch_senders(&mut ebpf));
                }
                if let Some(interface) = &interface {
                    kernel.guard = misses.note(
                        GUARD,
                        Guard::attach(&mut ebpf, config, interface, ports, inherited),
                    );
                }
                kernel.programs = Some(ebpf);
            }
        }
        let misses = misses.0.join("; ");
        match mode {
            _ if misses.is_empty() => info!("eBPF programs attached"),
            EbpfMode::Require => bail!("--ebpf require: cannot attach {misses}"),
            _ => warn!("serving without some or all of eBPF: cannot attach {misses}"),
        }
        Ok(kernel)
    }

    pub fn pinning(&self) -> Option<&Arc<Pinning>> {
        self.steering.as_ref().map(|steering| &steering.pinning)
    }

    /// Has every new connection to the port go to one of these listeners, one for each shard,
    /// whoever else listens there. False if there is no program to do that.
    pub fn steer_to(&mut self, listeners: &[TcpListener]) -> Result<bool> {
        let (Some(ebpf), Some(steering)) = (&mut self.programs, &mut self.steering) else {
            return Ok(false);
        };
        let result = steering.attach(ebpf, listeners);
        set_attached(PINNING, result.is_ok());
        result.map(|()| true).context("cannot attach sk_reuseport")
    }
}
