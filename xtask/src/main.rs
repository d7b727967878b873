//! pdproxy's development chores. `cargo xtask --help` lists them.

mod btf;
mod demo;
mod deployments;
mod dist;
mod ebpf;
mod fuzz;
#[cfg(test)]
mod layers;
mod pgo;
mod python;
mod released;
mod shell;
mod vm;
mod vmtest;

use anyhow::Result;
use clap::Parser;

use crate::shell::{cargo, command, run, target_dir};

#[derive(Parser)]
#[command(bin_name = "cargo xtask")]
enum Task {
    /// Start simulated workers and the proxy, and stream a completion
    Demo(demo::Options),
    /// Run every test; further arguments go to `cargo test`
    Test(Rest),
    /// Regenerate docs/reference/flags.md from the flags' definitions
    Docs,
    /// Check formatting and lints, of the eBPF programs and the Python too
    Lint,
    /// Rebuild the eBPF object that the proxy embeds
    BuildEbpf {
        /// Fail if the committed object differs from its source, and change nothing
        #[arg(long)]
        check: bool,
    },
    /// Build target/pgo/pdproxy with profile-guided optimization
    Pgo,
    /// Build the wheels, the tarball, the images and the chart into target/dist
    Dist(dist::Options),
    /// Measure the proxy: `micro` for criterion, or one of the suites that `bench -- --help` lists
    Bench(Rest),
    /// Replay a trace in virtual time, on modelled engines; `replay -- --help` lists the options
    Replay(Rest),
    /// Run the chaos test at full size; takes --requests N, --seed N, --mode read|write|sglang, --scenario kills|day-two and --combinations N
    Chaos(Rest),
    /// Check the proxy against real vLLM engines on the CPU, which takes 9 GB of disk; takes runs such as `quick`, or `manual` for the tutorial
    E2e(Rest),
    /// Check takeovers, a shared fleet and instruction counts against the last release; needs root and valgrind
    Released,
    /// Fuzz the parsers
    Fuzz(fuzz::Options),
    /// Run the kernel tests on Debian's 6.1 kernel under qemu
    Vmtest(vmtest::Options),
    /// Run what is in target/dist under real systemd, Slurm and Kubernetes, in a guest under qemu
    Deployments(deployments::Options),
}

#[derive(clap::Args)]
struct Rest {
    #[arg(trailing_var_arg = true, allow_hyphen_values = true)]
    arguments: Vec<String>,
}

fn main() -> Result<()> {
    match Task::parse() {
        Task::Demo(options) => demo::run(&options),
        Task::Test(rest) => test(&rest),
        Task::Docs => run(
            cargo("test --locked --package pdproxy --lib config::reference").env("UPDATE_DOCS", "1"),
        ),
        Task::Lint => lint(),
        Task::BuildEbpf { check } => ebpf::build(check),
        Task::Pgo => pgo::build(),
        Task::Dist(options) => dist::run(&options),
        Task::Bench(rest) if rest.arguments.first().is_some_and(|suite| suite == "micro") => {
            run(cargo("bench --locked --profile tools --package pdproxy --features benchmarks --bench micro --").args(&rest.arguments[1..]))
        }
        Task::Bench(rest) => {
            run(release_tool("pdproxy-bench")?
                .arg("--python-programs")
                .arg(python::environment()?)
                .args(rest.arguments))
        }
        Task::Replay(rest) => run(cargo("run --locked --profile tools --package pdproxy --example replay --").args(rest.arguments)),
        Task::Chaos(rest) => run(release_tool("pdproxy-chaos")?.args(rest.arguments)),
        Task::E2e(rest) => e2e(&rest),
        Task::Released => released::check(),
        Task::Fuzz(options) => fuzz::run(&options),
        Task::Vmtest(options) => vmtest::run_tests(&options),
        Task::Deployments(options) => deployments::run(&options),
    }
}

fn test(rest: &Rest) -> Result<()> {
    let mut tests = cargo("test --locked --package pdproxy --package xtask");
    match python::environment() {
        Ok(programs) => drop(tests.env("TEST_PYTHON", programs.join("python"))),
        Err(error) => eprintln!("the tests that use Python will be skipped: {error:#}"),
    }
    // Most tests spend their time waiting for other processes.
    if std::env::var_os("RUST_TEST_THREADS").is_none() {
        tests.env("RUST_TEST_THREADS", "4");
    }
    run(tests.args(&rest.arguments))
}

/// With no arguments, this runs the tutorial and then every mode.
fn e2e(rest: &Rest) -> Result<()> {
    let only_manual = rest.arguments == ["manual"];
    if only_manual || rest.arguments.is_empty() {
        run(&mut command(shell::root().join("tests/e2e/manual")))?;
    }
    if only_manual {
        return Ok(());
    }
    run(command(shell::root().join("tests/e2e/run"))
        .arg(shell::build("pdproxy")?)
        .args(&rest.arguments))
}

fn lint() -> Result<()> {
    run(&mut cargo("fmt --all --check"))?;
    run(&mut cargo(
        "clippy --locked --workspace --all-targets --features pdproxy/benchmarks -- -D warnings",
    ))?;
    ebpf::clippy()?;
    fuzz::lint()?;
    python::lint()
}

/// A tool of the test kit, to be run against the release build of the proxy.
fn release_tool(name: &str) -> Result<std::process::Command> {
    run(&mut cargo("build --locked --release --package pdproxy"))?;
    run(&mut cargo(
        "build --locked --profile tools --package pdproxy-testkit --bins",
    ))?;
    let mut tool = command(target_dir().join("tools").join(name));
    tool.arg("--proxy")
        .arg(target_dir().join("release/pdproxy"));
    Ok(tool)
}
