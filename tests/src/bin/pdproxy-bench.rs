//! Runs the benchmarks. `cargo xtask bench` builds and installs what they need.

use std::{env, fs, path::PathBuf};

use anyhow::{Result, bail, ensure};
use clap::{Parser, ValueEnum};
use pdproxy_testkit::{
    bench::{
        cost, hints, isolation, kernel, large_fleet, load, routing, saturation, scaling,
        scheduling,
        subject::{Kind, Subject},
        table, tenants, upgrade,
        workloads::positive,
    },
    harness::{cgroup::Cgroup, netns::Netns, raise_file_limit},
    sim::Mode,
    traffic,
};
use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};

#[derive(Parser)]
struct Options {
    #[arg(default_value = "cost")]
    suite: Suite,
    /// The pdproxy binary
    #[arg(long)]
    proxy: PathBuf,
    /// Another pdproxy binary to measure in the same run, such as the last release
    #[arg(long)]
    baseline: Option<PathBuf>,
    /// llm-d's sidecar, for the suite `sidecar`
    #[arg(long)]
    llm_d: Option<PathBuf>,
    /// The folder that has `vllm-router` and `smg`
    #[arg(long)]
    python_programs: PathBuf,
    #[arg(long, default_value_t = 5, value_parser = clap::value_parser!(u8).range(1..))]
    rounds: u8,
    /// The connector for pdproxy and vllm-router. SMG has NIXL pull unless this is `sglang`, and the floor unless it is `read`
    #[arg(long, default_value = "read")]
    mode: Mode,
    /// Run only the rows whose names contain this
    #[arg(long)]
    only: Option<String>,
    /// Run only these proxies
    #[arg(long, value_delimiter = ',')]
    proxies: Vec<String>,
    /// Draw the costs as an SVG here
    #[arg(long)]
    chart: Option<PathBuf>,
    #[command(flatten)]
    routing: routing::Options,
    #[command(flatten)]
    traffic: traffic::Options,
    /// Play the traffic this many times as fast as life
    #[arg(long, value_name = "FACTOR", default_value = "40", value_parser = positive)]
    speed: f64,
}

#[derive(Clone, Copy, ValueEnum)]
enum Suite {
    /// CPU, time to first token and memory, beside other proxies
    Cost,
    /// The most tokens a second that each proxy relays in time
    Saturation,
    /// Token delay beside huge prompts and scrapes
    Isolation,
    /// Cache hits and first tokens under each way of placing requests
    Routing,
    /// Turns a second and first tokens on time, for agents or for a trace
    Scheduling,
    /// Priorities and weights beside a flood; `--only priority` or `--only weights` runs one part
    Tenants,
    /// The CPU that hints take, among 8 and 32 daemons
    Hints,
    /// Time and memory at ten times the size; `--only fleet` varies only the number of workers
    Scaling,
    /// CPU per request with 2, 100 and 1,000 workers
    Fleet,
    /// Requests lost to takeovers, and to a restart of vllm-router; needs root
    Upgrade,
    /// CPU with eBPF on and off; needs root
    Ebpf,

    /// CPU for a long prompt, with and without passing its ids to decode
    PromptIds,
    /// `pdproxy sidecar` beside llm-d's; needs root
    Sidecar,
    /// XDP's time per packet; needs root
    Xdp,
}

/// Moves this process to one core, and returns another for the proxy.
fn divide_cores() -> Result<usize> {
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
    Ok(core)
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<()> {
    let options = Options::parse();
    // Redirecting needs a cgroup that holds the workers too.
    if Cgroup::enclosing().is_none()
        && let Ok(cgroup) = Cgroup::new()
    {
        let status = cgroup.run_again(env::args_os().skip(1))?.status()?;
        ensure!(status.success(), "the benchmark failed");
        return Ok(());
    }
    let core = divide_cores()?;
    raise_file_limit();
    let subject = |name, kind, program, flags: &str| Subject {
        name,
        kind,
        program,
        flags: flags.to_owned(),
        core,
    };
    let (python, cheapest) = (&options.python_programs, "--policy round_robin");
    let ours = subject("pdproxy", Kind::Pdproxy, options.proxy, "");
    let theirs = subject(
        "vllm-router",
        Kind::VllmRouter,
        python.join("vllm-router"),
        cheapest,
    );
    let tenants = tempfile::NamedTempFile::new()?;
    fs::write(
        &tenants,
        format!("[tenants.bench]\nkeys = ['{}']", load::KEY),
    )?;
    let production = ours.with(
        "production",
        &format!(
            "--tenants-file {} --resume-streams --access-log",
            tenants.path().display()
        ),
    );
    let mut all = vec![
        subject(
            "relay",
            Kind::Relay,
            env::current_exe()?.with_file_name("pdproxy-relay"),
            "",
        ),
        subject("HAProxy", Kind::Haproxy, "/usr/sbin/haproxy".into(), ""),
        subject(
            "floor",
            Kind::Floor,
            env::current_exe()?.with_file_name("pdproxy-floor"),
            "",
        ),
        ours.clone(),
        production.clone(),
        theirs.clone(),
        subject("SMG", Kind::Smg, python.join("smg"), cheapest),
    ];
    if let (Suite::Cost, Some(flags)) = (&options.suite, Cgroup::redirect_flags()) {
        all.insert(4, ours.with("redirect", &flags));
    }
    all.retain(|subject| {
        options.proxies.is_empty()
            || options
                .proxies
                .iter()
                .any(|name| name.eq_ignore_ascii_case(subject.name))
    });
    all.extend(
        options
            .baseline
            .map(|program| subject("baseline", Kind::Pdproxy, program, "")),
    );
    // vllm-router has no hand-off for SGLang.
    all.retain(|subject| options.mode != Mode::Sglang || subject.kind != Kind::VllmRouter);
    for missing in all.extract_if(.., |subject| !subject.program.exists()) {
        eprintln!(
            "{} is left out: there is no {}",
            missing.name,
            missing.program.display()
        );
    }

    let (mode, rounds, only) = (options.mode, options.rounds.into(), options.only.as_deref());
    let trial = ours.start(mode, "").await;
    println!(
        "eBPF programs attached: {}",
        trial.proxy.metric("pdproxy_ebpf_attached").await
    );
    drop(trial);
    match options.suite {
        Suite::Cost => {
            let rows = cost::compare(&all, mode, rounds, only).await;
            if let Some(path) = options.chart {
                fs::write(path, table::chart(&rows, &all)?)?;
            }
        }
        Suite::Saturation => {
            // The floor has no back-pressure, and a token's floor is the relay.
            all.retain(|subject| subject.kind != Kind::Floor && subject.name != production.name);
            saturation::report(&all, mode).await
        }
        Suite::Isolation => {
            isolation::report(&ours, rounds).await;
            isolation::report_agents(&production, rounds).await;
        }
        Suite::Routing => {
            routing::report(&ours, &theirs.with(theirs.name, ""), only, &options.routing).await?
        }
        Suite::Scheduling => {
            let theirs = theirs.with(theirs.name, "");
            scheduling::report(
                &ours,
                &theirs,
                &options.routing,
                &options.traffic,
                options.speed,
            )
            .await?
        }
        Suite::Tenants => tenants::report(&ours, only).await,
        Suite::Hints => hints::report(&ours, rounds).await,
        Suite::Scaling => {
            if only.is_none_or(|part| !"fleet".contains(part)) {
                scaling::report(&ours, rounds).await;
            }
            large_fleet::report(&ours).await;
        }
        Suite::Fleet => {
            all.retain(|subject| subject.kind == Kind::Pdproxy && subject.name != production.name);
            large_fleet::report_requests(&all, rounds).await
        }
        Suite::Upgrade => upgrade::report(&ours, &theirs, Mode::Read).await,
        Suite::Ebpf => {
            let subjects = [
                ours.with("eBPF on", "--ebpf require"),
                ours.with("eBPF off", "--ebpf off"),
            ];
            cost::compare(&subjects, mode, rounds, only.or(Some("CPU"))).await;
        }

        Suite::PromptIds => {
            let subjects = [
                ours.with("Off", "--pass-prompt-ids-from off"),
                ours.with("On", ""),
            ];
            cost::compare(&subjects, mode, rounds, Some("512 KiB")).await;
        }
        Suite::Sidecar => {
            // llm-d's sidecar listens on every interface.
            let host = Netns::create();
            let _inside = host.enter();
            let ours = subject("pdproxy", Kind::Sidecar, ours.program, "sidecar");
            let theirs =
                (options.llm_d).map(|program| subject("llm-d", Kind::Sidecar, program, ""));
            let subjects: Vec<_> = [ours].into_iter().chain(theirs).collect();
            cost::compare(&subjects, Mode::NixlPull, rounds, only).await;
        }
        Suite::Xdp => kernel::xdp(&ours, rounds).await,
    }
    Ok(())
}
