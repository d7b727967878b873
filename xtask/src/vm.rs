//! A guest on Debian's kernel under qemu. It has no network device.

use std::{fs, path::PathBuf, process::Command};

use anyhow::{Context, Result, ensure};

use crate::shell::{command, output, root, run, target_dir};

pub const NEEDS: &str =
    "the guest needs Debian 12 on x86-64 with qemu-system-x86 and busybox-static";

#[derive(clap::Args)]
pub struct Kernel {
    /// The Debian package of the kernel [default: the one that linux-image-amd64 depends on]
    #[arg(long)]
    kernel: Option<String>,
}

pub struct Guest {
    /// Holds the kernel and whatever else the guest boots from.
    pub home: PathBuf,
}

impl Guest {
    /// `init` is the script in `xtask/vm` that becomes the guest's first process.
    pub fn prepare(task: &str, kernel: &Kernel, init: &str) -> Result<Self> {
        let package = kernel.kernel.clone().map_or_else(default_kernel, Ok);
        let package = package.context(NEEDS)?;
        let home = target_dir().join(task).join(&package);
        fs::create_dir_all(&home)?;
        let guest = Self { home };
        let init = root().join("xtask/vm").join(init);
        run(guest.script("prepare.sh").arg(package).arg(init)).context(NEEDS)?;
        Ok(guest)
    }

    pub fn script(&self, name: &str) -> Command {
        let mut script = command("sh");
        script
            .arg(root().join("xtask/vm").join(name))
            .current_dir(&self.home);
        script
    }

    /// The caller adds the processors, the memory and the disks.
    pub fn qemu(&self, kernel_arguments: &str) -> Command {
        let mut qemu = command("timeout");
        qemu.current_dir(&self.home).args(
            "--foreground 3600 qemu-system-x86_64 -accel tcg -nic none -display none -no-reboot \
             -chardev stdio,id=console,logfile=console.log -serial chardev:console -kernel vmlinuz -initrd initrd"
                .split_whitespace(),
        );
        qemu.arg("-append").arg(format!(
            "console=ttyS0 quiet panic=-1 mitigations=off {kernel_arguments}"
        ));
        qemu
    }

    /// qemu's status says nothing of the guest's work, so the guest prints `passed` on its console.
    pub fn boot(&self, qemu: &mut Command, passed: &str) -> Result<()> {
        run(qemu).context(NEEDS)?;
        let console = fs::read(self.home.join("console.log"))?;
        ensure!(
            String::from_utf8_lossy(&console).contains(passed),
            "the checks failed in the guest"
        );
        Ok(())
    }
}

fn default_kernel() -> Result<String> {
    let dependencies = output(command("apt-cache").args(["depends", "linux-image-amd64"]))?;
    let package = dependencies
        .lines()
        .find_map(|line| line.trim().strip_prefix("Depends: "));
    Ok(package.context("run `apt-get update` first")?.to_owned())
}
