//! Runs the chaos test at any size.

use std::{env, path::PathBuf, process::Command};

use anyhow::{Result, ensure};
use clap::Parser;
use pdproxy_testkit::{chaos, harness::cgroup::Cgroup, sim::Mode};

#[derive(Parser)]
struct Options {
    /// The pdproxy binary
    #[arg(long)]
    proxy: PathBuf,
    /// Requests in each mode
    #[arg(long, default_value_t = 1_000_000)]
    requests: u64,
    #[arg(long, default_value_t = 1)]
    seed: u64,
    #[arg(long, value_delimiter = ',', default_value = "read,write")]
    mode: Vec<Mode>,
    #[arg(long, default_value = "day-two")]
    scenario: chaos::Scenario,
    /// Give the proxy this flag
    #[arg(long)]
    resume_streams: bool,
    /// Have the kernel redirect answers, in a cgroup made for the run. It needs root
    #[arg(long)]
    redirect: bool,
    /// Instead, run this many random combinations of features with tenants, at 2,000 requests each
    #[arg(long)]
    combinations: Option<u64>,
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<()> {
    let options = Options::parse();
    if options.redirect && Cgroup::enclosing().is_none() {
        let status = Cgroup::new()?.run_again(env::args_os().skip(1))?.status()?;
        ensure!(status.success(), "the run failed");
        return Ok(());
    }
    let ebpf = Cgroup::redirect_flags().unwrap_or("--ebpf off".into());
    if let Some(count) = options.combinations {
        let mut seeds = fastrand::Rng::with_seed(options.seed);
        for seed in (0..count).map(|_| seeds.u64(..)) {
            let tally = chaos::features::run(|| Command::new(&options.proxy), 2000, seed).await;
            println!("{:?}: {tally:?}", chaos::features::Features::of(seed));
        }
        return Ok(());
    }
    for mode in options.mode {
        let tally = chaos::run(
            || {
                let mut proxy = Command::new(&options.proxy);
                proxy.args(ebpf.split(' '));
                proxy.args(options.resume_streams.then_some("--resume-streams"));
                proxy
            },
            options.scenario,
            mode,
            chaos::MANY_CLIENTS,
            options.requests,
            options.seed,
        )
        .await;
        println!("{mode:?}: nothing hung, was wrong or was left behind: {tally:#?}");
    }
    Ok(())
}
