//! Fetches the few Debian packages that the images need. apt checks their signatures, and keeps
//! its state under `target/`, so this needs no root and works for another architecture.

use std::{
    fs,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result};

use super::{
    archive::sorted_files,
    release::{Arch, emptied, work_dir},
};
use crate::shell::{command, output, run};

const PACKAGES: [&str; 4] = ["base-files", "busybox", "ca-certificates", "libc6"];
const SOURCES: [&str; 3] = [
    "debian bookworm",
    "debian bookworm-updates",
    "debian-security bookworm-security",
];
const KEYRING: &str = "/usr/share/keyrings/debian-archive-keyring.gpg";
const NEEDS: &str = "the images need apt, dpkg and debian-archive-keyring";

/// Returns a folder that holds the packages' files. None of their scripts is run.
pub fn unpack(arch: Arch) -> Result<PathBuf> {
    let home = work_dir().join(format!("debian-{}", arch.debian));
    let (downloads, files) = (emptied(home.join("debs"))?, emptied(home.join("files"))?);
    let settings = configure_apt(arch, &home)?;
    let apt = || {
        let mut apt = command("apt-get");
        apt.args(["-qq", "--config-file"]).arg(&settings);
        apt
    };
    run(apt().args(["update", "--error-on=any"])).context(NEEDS)?;
    run(apt().arg("download").args(PACKAGES).current_dir(&downloads))?;

    // Vulnerability scanners learn from this file what an image holds.
    let mut status = String::new();
    for package in sorted_files(&downloads)? {
        run(command("dpkg-deb").arg("-x").args([&package, &files])).context(NEEDS)?;
        status += &output(command("dpkg-deb").arg("--field").arg(&package))?;
        status += "\nStatus: install ok installed\n\n";
    }
    fs::create_dir_all(files.join("var/lib/dpkg"))?;
    fs::write(files.join("var/lib/dpkg/status"), status)?;
    Ok(files)
}

/// The machine's own settings still apply, such as a proxy, but its sources and hooks do not.
fn configure_apt(arch: Arch, home: &Path) -> Result<PathBuf> {
    fs::create_dir_all(home.join("lists/partial"))?;
    let line = |source| format!("deb [signed-by={KEYRING}] http://deb.debian.org/{source} main\n");
    fs::write(home.join("sources.list"), SOURCES.map(line).concat())?;
    let (path, home, arch) = (home.join("apt.conf"), home.display(), arch.debian);
    let settings = format!(
        r#"#clear APT::Architectures;
#clear APT::Update;
APT::Architecture "{arch}";
APT::Architectures {{ "{arch}"; }};
Acquire::Languages "none";
Dir::Cache "{home}";
Dir::State "{home}";
Dir::State::status "/dev/null";
Dir::Etc::SourceList "{home}/sources.list";
Dir::Etc::SourceParts "/dev/null";
"#
    );
    fs::write(&path, settings)?;
    Ok(path)
}
