//! Builds the last release from git's history, and checks the current code beside it.

use std::{fs, path::PathBuf};

use anyhow::{Context, Result};

use crate::shell::{build, cargo, command, output, run, target_dir};

/// 0.1.0.
const COMMIT: &str = "e6f131c";
const BUILD: &str = "build --locked --profile tools --package pdproxy";

/// Takeovers from it and back, a fleet shared with it, and the instructions of both.
pub fn check() -> Result<()> {
    let earlier = build_earlier()?;
    let tests = "test --locked --package pdproxy --package xtask released:: -- --ignored";
    run(cargo(tests).env("EARLIER_PDPROXY", &earlier))?;
    run(&mut cargo(BUILD))?;
    run(command(build("pdproxy-instructions")?)
        .arg("--proxy")
        .arg(target_dir().join("tools/pdproxy"))
        .arg("--baseline")
        .arg(earlier))
}

/// It shares the target folder, so that the dependencies are built once.
fn build_earlier() -> Result<PathBuf> {
    let folder = target_dir().join("released").join(COMMIT);
    let binary = folder.join("pdproxy");
    if !binary.exists() {
        let archive = output(
            command("git")
                .args(["archive", COMMIT, "--output"])
                .arg(target_dir().join("released.tar")),
        );
        archive.with_context(|| {
            format!("this checkout lacks {COMMIT}: run `git fetch --unshallow`")
        })?;
        tar::Archive::new(fs::File::open(target_dir().join("released.tar"))?).unpack(&folder)?;
        // The workspace's manifest says why valgrind needs this.
        run(cargo(BUILD)
            .args(["--features", "rustix/use-libc-auxv"])
            .current_dir(&folder)
            .env("CARGO_TARGET_DIR", target_dir()))?;
        fs::copy(target_dir().join("tools/pdproxy"), &binary)?;
    }
    Ok(binary)
}
