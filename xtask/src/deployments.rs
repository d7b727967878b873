//! Installs what is in `target/dist` in a guest, under real systemd, Slurm and Kubernetes. The checks
//! themselves are in `tests/deployments`.

use std::{
    env, fs,
    path::{Path, PathBuf},
    process::Command,
};

use anyhow::{Context, Result, ensure};
use clap::ValueEnum;

use crate::{
    dist::{emptied, out_dir},
    shell::{self, cargo, root, target_dir},
    vm::{Guest, Kernel},
};

/// The guest's clock advances a nanosecond for each instruction. So however slow or busy the host is,
/// the deployments' own timeouts can stay as they are.
const MACHINE: &str = "-icount shift=0 -cpu Nehalem -smp 1 -m 6G -device virtio-rng-pci \
                       -drive file=root.img,format=raw,if=virtio,snapshot=on";

#[derive(clap::Args)]
pub struct Options {
    /// What to run, each in a fresh guest [default: all]
    deployments: Vec<Deployment>,
    #[command(flatten)]
    kernel: Kernel,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Deployment {
    Systemd,
    Slurm,
    Kubernetes,
}

pub fn run(options: &Options) -> Result<()> {
    ensure!(
        out_dir().exists(),
        "run `cargo xtask dist tarball images` first"
    );
    let deployments = match &options.deployments[..] {
        [] => Deployment::value_variants(),
        chosen => chosen,
    };
    let mut inputs = vec![("checkout", root().to_owned()), ("dist", out_dir())];
    if deployments.contains(&Deployment::Kubernetes) {
        inputs.push(("kubernetes", kubernetes_programs()?));
    }
    let guest = Guest::prepare("deployments", &options.kernel, "init-systemd.sh")?;
    shell::run(&mut guest.script("build-root.sh"))
        .context("the guest's disk needs mmdebstrap, e2fsprogs and root")?;
    shell::run(&mut cargo(
        "build --locked --profile tools --package pdproxy-testkit --bin pdproxy-sim",
    ))?;
    inputs.push(("tools", target_dir().join("tools")));

    for deployment in deployments {
        let name = deployment.to_possible_value().context("it has no name")?;
        check(&guest, name.get_name(), &inputs)?;
    }
    Ok(())
}

fn check(guest: &Guest, name: &str, inputs: &[(&str, PathBuf)]) -> Result<()> {
    let logs = emptied(target_dir().join("deployments/logs").join(name))?;
    // This replaces the usual target, so no service starts until a check starts it.
    let mut qemu = guest.qemu(&format!(
        "systemd.run=\"/usr/bin/env -C /mnt/checkout/tests python3 -B -u -m deployments {name}\" \
         systemd.run_success_action=poweroff-immediate systemd.run_failure_action=poweroff-immediate"
    ));
    qemu.args(MACHINE.split_whitespace());
    for (tag, folder) in inputs {
        share(&mut qemu, tag, folder, "on");
    }
    share(&mut qemu, "logs", &logs, "off");
    guest
        .boot(&mut qemu, &format!("deployments: {name} passed"))
        .with_context(|| format!("{name} failed, and its logs are in {}", logs.display()))
}

/// The guest finds the folder at `/mnt/TAG`.
fn share(qemu: &mut Command, tag: &str, folder: &Path, read_only: &str) {
    let path = folder.display().to_string().replace(',', ",,");
    qemu.arg("-virtfs").arg(format!(
        "local,path={path},mount_tag={tag},security_model=none,readonly={read_only},multidevs=remap"
    ));
}

fn kubernetes_programs() -> Result<PathBuf> {
    let programs = "etcd helm kube-apiserver kube-controller-manager kube-proxy kube-scheduler kubectl kubelet";
    let has_all = |folder: &PathBuf| programs.split(' ').all(|name| folder.join(name).is_file());
    let folder = env::split_paths(&env::var_os("PATH").unwrap_or_default()).find(has_all);
    let folder = folder.with_context(|| format!("one folder of PATH must hold {programs}"))?;
    Ok(fs::canonicalize(folder)?)
}
