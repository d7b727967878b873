//! Runs the kernel tests on Debian's kernel under qemu, since GPU nodes run older kernels with
//! stricter verifiers. The guest sees the host's files read-only, and uses its iproute2 and nftables.

use anyhow::{Context, Result};

use crate::{
    shell::{cargo, output},
    vm::{Guest, Kernel},
};

#[derive(clap::Args)]
pub struct Options {
    #[command(flatten)]
    kernel: Kernel,
    /// Run the tests whose names contain this
    #[arg(default_value = "kernel")]
    filter: String,
}

pub fn run_tests(options: &Options) -> Result<()> {
    let guest = Guest::prepare("vmtest", &options.kernel, "init.sh")?;

    // Emulation is too slow for a debug build.
    let built = output(&mut cargo(
        "test --locked --profile tools --package pdproxy --test suite --no-run --message-format json",
    ))?;
    let mut executables = built
        .split("\"executable\":\"")
        .skip(1)
        .filter_map(|rest| rest.split('"').next());
    let suite = executables
        .find(|path| path.contains("/suite-"))
        .context("cargo built no test suite")?;

    let mut qemu = guest.qemu(&format!("SUITE={suite} FILTER={}", options.filter));
    qemu.args(
        "-cpu max -smp 2 -m 3G -virtfs local,path=/,mount_tag=host,security_model=none,readonly=on,multidevs=remap"
            .split_whitespace(),
    );
    guest.boot(&mut qemu, "vmtest: passed")
}
