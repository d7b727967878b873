//! The parts of a release, its architectures, and the names of its files.

use std::{env, fs, path::PathBuf};

use anyhow::{Context, Result};

use crate::shell::target_dir;

pub const VERSION: &str = env!("CARGO_PKG_VERSION");
pub const CHECKSUMS: &str = "SHA256SUMS";
pub const NOTICES: &str = "THIRD-PARTY-LICENSES";
/// This sets the oldest glibc that the binaries run on. vllm-router's wheel has the same tag.
pub const MANYLINUX: &str = "manylinux_2_28";

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
pub enum Part {
    Wheels,
    Tarball,
    Images,
    Chart,
    /// `cargo install --git` of the last commit, which only --check does
    Git,
}

#[derive(Clone, Copy, PartialEq)]
pub struct Arch {
    /// As Rust, Python and `uname` call it.
    pub name: &'static str,
    /// As Debian and OCI call it.
    pub debian: &'static str,
}

impl Arch {
    const X86_64: Self = Self {
        name: "x86_64",
        debian: "amd64",
    };
    pub const AARCH64: Self = Self {
        name: "aarch64",
        debian: "arm64",
    };
    pub const ALL: [Self; 2] = [Self::X86_64, Self::AARCH64];

    pub fn host() -> Result<Self> {
        let host = Self::ALL.into_iter().find(|arch| arch.is_host());
        host.context("releases are built on x86-64 or aarch64")
    }

    pub fn is_host(self) -> bool {
        self.name == env::consts::ARCH
    }

    pub fn target(self) -> String {
        format!("{}-unknown-linux-gnu", self.name)
    }

    /// Where the build leaves the binary for the tarball and the images.
    pub fn binary(self) -> PathBuf {
        work_dir().join(format!("pdproxy-{}", self.name))
    }

    pub fn wheel(self) -> String {
        format!("pdproxy-{VERSION}-py3-none-{MANYLINUX}_{}.whl", self.name)
    }

    /// The tarball's name without `.tar.gz`, which is also the folder in it.
    pub fn tarball_stem(self) -> String {
        format!("pdproxy-{VERSION}-linux-{}", self.name)
    }

    pub fn image(self, name: &str) -> String {
        format!("{name}-{VERSION}-image-{}.tar", self.name)
    }
}

pub fn out_dir() -> PathBuf {
    target_dir().join("dist")
}

pub fn work_dir() -> PathBuf {
    target_dir().join("dist-work")
}

/// Makes the folder, without whatever an earlier build left in it.
pub fn emptied(folder: PathBuf) -> Result<PathBuf> {
    if folder.exists() {
        fs::remove_dir_all(&folder)?;
    }
    fs::create_dir_all(&folder)?;
    Ok(folder)
}
