//! Runs the kernel tests on Debian's kernel under qemu, since GPU nodes run older kernels with
//! stricter verifiers. The guest has no network device, and sees the host's files read-only.

use std::{fs, path::Path};

use anyhow::{Context, Result, ensure};

use crate::shell::{cargo, command, output, root, run, target_dir};

const NEEDS: &str =
    "vmtest needs Debian 12 on x86-64 with qemu-system-x86, busybox-static, iproute2 and nftables";
const PASSED: &str = "vmtest: passed";

#[derive(clap::Args)]
pub struct Options {
    /// The Debian package of the kernel [default: the one that linux-image-amd64 depends on]
    #[arg(long)]
    kernel: Option<String>,
    /// Run the tests whose names contain this
    #[arg(default_value = "kernel")]
    filter: String,
}

pub fn run_tests(options: &Options) -> Result<()> {
    let package = options
        .kernel
        .clone()
        .map_or_else(default_kernel, Ok)
        .context(NEEDS)?;
    let home = target_dir().join("vmtest").join(&package);
    fs::create_dir_all(&home)?;
    let script = |name: &str| root().join("xtask/vm").join(name);
    run(command("sh")
        .arg(script("prepare.sh"))
        .arg(&package)
        .arg(script("init.sh"))
        .current_dir(&home))
    .context(NEEDS)?;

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
    boot(&home, suite, &options.filter)
}

fn default_kernel() -> Result<String> {
    let dependencies = output(command("apt-cache").args(["depends", "linux-image-amd64"]))?;
    let package = dependencies
        .lines()
        .find_map(|line| line.trim().strip_prefix("Depends: "));
    Ok(package.context("run `apt-get update` first")?.to_owned())
}

fn boot(home: &Path, suite: &str, filter: &str) -> Result<()> {
    let mut qemu = command("timeout");
    qemu.current_dir(home).args(
        "--foreground 3600 qemu-system-x86_64 -accel tcg -cpu max -smp 2 -m 3G -nic none -display none -no-reboot \
         -chardev stdio,id=console,logfile=console.log -serial chardev:console -kernel vmlinuz -initrd initrd \
         -virtfs local,path=/,mount_tag=host,security_model=none,readonly=on,multidevs=remap"
            .split_whitespace(),
    );
    qemu.arg("-append").arg(format!(
        "console=ttyS0 quiet panic=-1 mitigations=off SUITE={suite} FILTER={filter}"
    ));
    run(&mut qemu).context(NEEDS)?;
    let console = fs::read(home.join("console.log"))?;
    ensure!(
        String::from_utf8_lossy(&console).contains(PASSED),
        "the kernel tests failed in the guest"
    );
    Ok(())
}
