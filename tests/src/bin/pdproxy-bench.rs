//! Runs the benchmarks. `cargo xtask bench` builds and installs what they need.

use std::path::PathBuf;

use anyhow::{Result, bail};
use clap::{Parser, ValueEnum};
use pdproxy_testkit::{
    bench::{cpu, kernel, routing, scaling, subject::Subject, upgrade},
    sim::Mode,
};
use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};

#[derive(Parser)]
struct Options {
    #[arg(default_value = "cpu")]
    suite: Suite,
    #[arg(long)]
    proxy: PathBuf,
    #[arg(long)]
    vllm_router: PathBuf,
    #[arg(long, default_value_t = 5, value_parser = clap::value_parser!(u8).range(1..))]
    rounds: u8,
    #[arg(long, default_value = "read")]
    mode: Mode,
    /// Run only the works whose names contain this
    #[arg(long)]
    only: Option<String>,
}

#[derive(Clone, Copy, ValueEnum)]
enum Suite {
    /// CPU per request and per token, beside vllm-router
    Cpu,
    /// Cache hits and first tokens under each way of placing requests
    Routing,
    /// Time and memory at ten times the size
    Scaling,
    /// Requests lost to takeovers, and to a restart of vllm-router; needs root
    Upgrade,
    /// CPU with eBPF on and off; needs root
    Ebpf,
    /// XDP's time per packet; needs root
    Xdp,
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<()> {
    let options = Options::parse();
    let usable = sched_getaffinity(None)?;
    let cores: Vec<_> = (0..CpuSet::MAX_CPU)
        .filter(|&core| usable.is_set(core))
        .collect();
    let [core, .., own_core] = cores[..] else {
        bail!("the benchmark needs two cores");
    };
    // Workers are threads of this process, and inherit this.
    let mut own = CpuSet::new();
    own.set(own_core);
    sched_setaffinity(None, &own)?;

    let ours = Subject {
        name: "pdproxy",
        program: options.proxy,
        flags: "",
        core,
    };
    let theirs = Subject {
        name: "vllm-router",
        program: options.vllm_router,
        flags: "",
        core,
    };
    let probe = ours.start(options.mode, "").await;
    println!(
        "eBPF programs attached: {}",
        probe.proxy.metric("pdproxy_ebpf_attached").await
    );
    drop(probe);
    let rounds = options.rounds.into();
    match options.suite {
        Suite::Cpu => {
            let theirs = Subject {
                flags: "--policy round_robin",
                ..theirs
            };
            cpu::compare(&[ours, theirs], options.mode, rounds, true).await;
        }
        Suite::Routing => routing::report(&ours, &theirs, options.only.as_deref()).await,
        Suite::Scaling => scaling::report(&ours, rounds).await,
        Suite::Upgrade => upgrade::report(&ours, &theirs, options.mode).await,
        Suite::Ebpf => {
            let subjects =
                [("eBPF on", "--ebpf require"), ("eBPF off", "--ebpf off")].map(|(name, flags)| {
                    Subject {
                        name,
                        flags,
                        ..ours.clone()
                    }
                });
            cpu::compare(&subjects, options.mode, rounds, false).await;
        }
        Suite::Xdp => kernel::xdp(&ours, rounds).await,
    }
    Ok(())
}
