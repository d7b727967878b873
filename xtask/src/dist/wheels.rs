//! Builds the wheel that holds the binary, and the one that stands in for vllm-router.

use std::{
    env, fs,
    path::{Path, PathBuf},
    process::Command,
};

use anyhow::{Context, Result};

use super::release::{Arch, MANYLINUX, NOTICES, VERSION, emptied, out_dir, work_dir};
use crate::{
    python,
    shell::{command, output, root, run, target_dir},
};

/// Compiles the proxy, which Zig links against an old glibc. Returns the wheel, and leaves its
/// binary at `arch.binary()`.
pub fn build_binary(arch: Arch, notices: &str, profile: Option<&Path>) -> Result<PathBuf> {
    let project = stage("pdproxy")?;
    fs::write(project.join(NOTICES), notices)?;
    let mut maturin = tool("maturin", &project)?;
    maturin
        .args(["build", "--locked", "--release", "--zig", "--out", "."])
        .args(["--compatibility", MANYLINUX, "--auditwheel", "check"])
        .args(["--target", &arch.target(), "--target-dir"])
        .arg(target_dir().join("dist-build"));
    if let Some(profile) = profile {
        let flag = format!("-Cprofile-use={}", profile.display());
        maturin.env("CARGO_ENCODED_RUSTFLAGS", flag);
    }
    if !has_standard_library(arch)? {
        eprintln!(
            "compiling the standard library too, since `rustup target add {}` has not been run",
            arch.target()
        );
        maturin
            .env("RUSTC_BOOTSTRAP", "1")
            .env("CARGO_UNSTABLE_BUILD_STD", "std,panic_unwind");
    }
    // Asked to strip only debug information, Zig also drops the names that perf and backtraces show.
    run(maturin.args(["--", "-Cstrip=none"]))?;

    run(tool("python", &project)?.args(["-m", "zipfile", "--extract", &arch.wheel(), "wheel"]))?;
    let binary = project.join(format!("wheel/pdproxy-{VERSION}.data/scripts/pdproxy"));
    run(command("install").args([binary, arch.binary()]))?;
    Ok(project.join(arch.wheel()))
}

pub fn build_launcher() -> Result<()> {
    let project = stage("pdproxy-vllm-router")?;
    run(command("cp")
        .args(["--recursive", "deploy/python/vllm_router"])
        .arg(&project))?;
    run(tool("python", &project)?
        .args(["-m", "flit_core.wheel", "--outdir"])
        .arg(out_dir()))
}

/// Makes a Python project from its template. The checkout cannot be one, because a wheel's licence
/// files must lie inside its project and the notices are generated.
fn stage(name: &str) -> Result<PathBuf> {
    let project = emptied(work_dir().join(name))?;
    let template = fs::read_to_string(root().join(format!("deploy/python/{name}.toml")))?;
    let checkout = root().to_str().context("the checkout's path is not text")?;
    let settings = template
        .replace("@VERSION@", VERSION)
        .replace("@ROOT@", checkout);
    fs::write(project.join("pyproject.toml"), settings)?;
    fs::copy(root().join("LICENSE"), project.join("LICENSE"))?;
    Ok(project)
}

/// The environment's programs lead the path, because that is where maturin looks for Zig.
fn tool(name: &str, project: &Path) -> Result<Command> {
    let programs = python::install("deploy/python/requirements.txt", "python-dist")?;
    let mut tool = command(programs.join(name));
    let path = env::var_os("PATH").unwrap_or_default();
    let path = env::join_paths([programs].into_iter().chain(env::split_paths(&path)))?;
    tool.env("PATH", path).current_dir(project);
    Ok(tool)
}

fn has_standard_library(arch: Arch) -> Result<bool> {
    let print = ["--print", "target-libdir", "--target", &arch.target()];
    Ok(Path::new(&output(command("rustc").args(print))?).exists())
}
