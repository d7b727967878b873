//! Loads the eBPF programs, attaches them and reads their maps.
//!
//! The programs balance connections over shards, measure the traffic to workers, filter packets and
//! redirect answers from socket to socket.
//! Each is optional, and the proxy serves without those that cannot be attached.

pub(crate) mod cgroup;
mod guard;
pub(crate) mod interfaces;
mod object;
mod pinning;
mod redirect;
mod redirect_check;
mod syscalls;
mod traffic;

use std::{net::TcpListener, sync::Arc};

use anyhow::{Context, Result, bail, ensure};
use aya::Ebpf;
use tracing::{info, warn};

pub(crate) use self::{
    guard::{GuardedPorts, XdpGuard, XdpLink},
    object::{explain, trial_load},
    pinning::{Pinning, ShardLoad},
    redirect::Budget,
    syscalls::{
        is_peer_full, map_large_allocations, return_free_memory, set_user_timeout,
        shorten_time_slice,
    },
    traffic::{CountedSocket, Traffic, WorkerCounter},
};
use self::{
    object::{ARRIVALS, GUARD, PINNING, REDIRECT, SENDER},
    pinning::Steering,
};
use crate::{
    config::{Config, EbpfMode},
    observe::series,
};

/// Everything is detached when this is dropped or the process ends, however it ends.
#[derive(Default)]
pub(crate) struct Kernel {
    programs: Option<Ebpf>,
    steering: Option<Steering>,
    pub traffic: Option<Arc<Traffic>>,
    pub guard: Option<XdpGuard>,
}

/// The programs that could not be attached, and why.
#[derive(Default)]
struct AttachFailures(Vec<String>);

impl AttachFailures {
    fn check<T>(&mut self, program: &'static str, result: Result<T>) -> Option<T> {
        set_attached(program, result.is_ok());
        result.map_err(|error| self.add(program, &error)).ok()
    }

    fn add(&mut self, what: &str, error: &anyhow::Error) {
        self.0.push(format!("{what}: {}", explain(error)));
    }
}

fn set_attached(program: &'static str, attached: bool) {
    metrics::gauge!(series::EBPF_ATTACHED, "program" => program).set(u8::from(attached));
}

impl Kernel {
    /// Loads and attaches everything that does not need a listener. This must run on the control
    /// thread's runtime, which forwards the programs' log.
    pub fn attach(
        config: &Config,
        ports: &GuardedPorts,
        inherited: Option<XdpLink>,
    ) -> Result<Self> {
        let mode = config.serving.ebpf;
        let interface = config.xdp.interface.as_ref().map(|name| {
            ensure!(
                mode != EbpfMode::Off,
                "--xdp-interface cannot work with --ebpf off"
            );
            let mut interfaces = interfaces::list()?.into_iter();
            let found = interfaces.find(|interface| interface.name == *name);
            found.with_context(|| format!("--xdp-interface: there is no interface {name}"))
        });
        let interface = interface.transpose()?;
        let cgroup = config.serving.ebpf_redirect_cgroup.as_deref().map(|path| {
            ensure!(
                mode != EbpfMode::Off,
                "--ebpf-redirect-cgroup cannot work with --ebpf off"
            );
            redirect::open_cgroup(path)
        });
        let cgroup = cgroup.transpose()?;
        let optional = [(GUARD, interface.is_none()), (REDIRECT, cgroup.is_none())];
        let unused = Vec::from_iter(
            optional
                .iter()
                .filter_map(|&(name, is_off)| is_off.then_some(name)),
        );
        for program in [PINNING, ARRIVALS, SENDER, GUARD, REDIRECT] {
            if !unused.contains(&program) {
                set_attached(program, false);
            }
        }
        let (mut kernel, mut failures) = (Self::default(), AttachFailures::default());
        if mode == EbpfMode::Off {
            return Ok(kernel);
        }

        match object::load(config.serving.shards(), &unused) {
            Err(error) => failures.add("the programs", &error),
            Ok(mut ebpf) => {
                kernel.steering = failures.check(PINNING, Steering::load(&mut ebpf));
                kernel.traffic = failures.check(ARRIVALS, Traffic::load(&mut ebpf).map(Arc::new));
                if let Some(traffic) = &kernel.traffic {
                    failures.check(SENDER, traffic.watch_senders(&mut ebpf));
                    if let Some(cgroup) = cgroup {
                        failures.check(REDIRECT, traffic.redirect_within(cgroup, &mut ebpf));
                    }
                }
                if let Some(interface) = &interface {
                    let guard = XdpGuard::attach(&mut ebpf, config, interface, ports, inherited);
                    kernel.guard = failures.check(GUARD, guard);
                }
                kernel.programs = Some(ebpf);
            }
        }
        let failures = failures.0.join("; ");
        match mode {
            _ if failures.is_empty() => info!("eBPF programs attached"),
            EbpfMode::Require => bail!("--ebpf require: cannot attach {failures}"),
            _ => warn!("serving without some or all of eBPF: cannot attach {failures}"),
        }
        Ok(kernel)
    }

    pub fn pinning(&self) -> Option<&Arc<Pinning>> {
        self.steering.as_ref().map(|steering| &steering.pinning)
    }

    /// Sends every new connection on the main port to one of `listeners`, even if another process
    /// listens there too. There is one listener for each shard, and so there is for each of the
    /// `extra` ports. Returns false if the program is not loaded.
    pub fn steer_to(
        &mut self,
        listeners: &[TcpListener],
        extra: &[&[TcpListener]],
    ) -> Result<bool> {
        let (Some(ebpf), Some(steering)) = (&mut self.programs, &mut self.steering) else {
            return Ok(false);
        };
        let result = steering.attach(ebpf, listeners, extra);
        set_attached(PINNING, result.is_ok());
        result.map(|()| true).context("cannot attach sk_reuseport")
    }
}
