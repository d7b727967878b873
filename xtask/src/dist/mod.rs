//! Builds what a release consists of into `target/dist`, and publishes none of it.

mod archive;
mod check;
mod debian;
mod image;
mod layer;
mod notices;
mod release;
mod tarball;
mod wheels;

use std::fs;

use anyhow::{Context, Result, ensure};

use self::release::{Arch, CHECKSUMS, Part, VERSION};
pub use self::release::{emptied, out_dir};
use crate::{
    pgo,
    shell::{self, command, output},
};

#[derive(clap::Args)]
pub struct Options {
    /// What to build or check [default: all]
    parts: Vec<Part>,
    /// Also cross-build for aarch64, or check that build under qemu
    #[arg(long)]
    aarch64: bool,
    /// Build this machine's binary with profile-guided optimization
    #[arg(long, conflicts_with = "check")]
    pgo: bool,
    /// Instead of building, install what is in target/dist and stream a completion from each part
    #[arg(long)]
    check: bool,
}

impl Options {
    fn wants(&self, part: Part) -> bool {
        self.parts.is_empty() || self.parts.contains(&part)
    }
}

pub fn run(options: &Options) -> Result<()> {
    // This machine's architecture is first, since only its binary can write the man pages.
    let mut arches = vec![Arch::host()?];
    arches.extend(options.aarch64.then_some(Arch::AARCH64));
    arches.dedup();
    if options.check {
        check::run(&arches, |part| options.wants(part))
    } else {
        build(options, &arches)
    }
}

fn build(options: &Options, arches: &[Arch]) -> Result<()> {
    ensure!(
        !options.parts.contains(&Part::Git),
        "`git` has nothing to build: add --check"
    );
    emptied(out_dir())?;
    if options.wants(Part::Chart) {
        package_chart()?;
    }
    if options.parts != [Part::Chart] {
        build_binaries(options, arches)?;
    }
    write_checksums()
}

/// The tarball and the images get the very binary that is in the wheel.
fn build_binaries(options: &Options, arches: &[Arch]) -> Result<()> {
    let notices = notices::gather()?;
    let mut profile = options.pgo.then(pgo::record).transpose()?;
    for &arch in arches {
        let wheel = wheels::build_binary(arch, &notices, profile.as_deref())?;
        if let Some(profile) = profile.take() {
            pgo::check_applied(&profile, &arch.binary())?;
        }
        if options.wants(Part::Wheels) {
            fs::copy(wheel, out_dir().join(arch.wheel()))?;
        }
        if options.wants(Part::Tarball) {
            tarball::build(arch, &notices)?;
        }
        if options.wants(Part::Images) {
            image::build_both(arch, &notices)?;
        }
    }
    if options.wants(Part::Wheels) {
        wheels::build_launcher()?;
    }
    Ok(())
}

fn package_chart() -> Result<()> {
    let mut helm = command("helm");
    helm.args(["package", "deploy/chart", "--destination"])
        .arg(out_dir())
        .args(["--version", VERSION, "--app-version", VERSION]);
    shell::run(&mut helm).context("the chart needs Helm; `dist wheels tarball images` does not")
}

fn write_checksums() -> Result<()> {
    let files = fs::read_dir(out_dir())?.map(|file| Ok(file?.file_name()));
    let mut files = files.collect::<Result<Vec<_>>>()?;
    files.sort();
    let sums = output(command("sha256sum").args(files).current_dir(out_dir()))?;
    fs::write(out_dir().join(CHECKSUMS), format!("{sums}\n"))?;
    println!("built in {}:\n{sums}", out_dir().display());
    Ok(())
}
