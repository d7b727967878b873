//! Builds the kernel programs into the object that the proxy embeds, the same bytes anywhere.

use std::{env, fs, path::PathBuf, process::Command};

use anyhow::{Context, Result, ensure};

use crate::{
    btf,
    shell::{cargo, command, output, root, run, target_dir},
};

const OBJECT: &str = "proxy/src/kernel/programs.bpf.o";
const TARGET: &str = "bpfel-unknown-none";
const TOOLCHAIN_HELP: &str = "docs/internals/development.md lists the eBPF toolchain";

/// Rebuilds the object, or with `check` fails if the committed one differs.
pub fn build(check: bool) -> Result<()> {
    run(&mut cargo_for_bpf("build")?).context(TOOLCHAIN_HELP)?;
    let linked = target_dir().join(TARGET).join("ebpf/programs");
    let stripped = linked.with_extension("o");
    let strip = env::var_os("LLVM_STRIP").unwrap_or_else(|| "llvm-strip-22".into());
    run(command(strip).args(["-g", "-o"]).args([&stripped, &linked])).context(TOOLCHAIN_HELP)?;

    let mut fresh = fs::read(&stripped)?;
    btf::sort_declarations(&mut fresh)?;
    let committed = root().join(OBJECT);
    if fs::read(&committed).is_ok_and(|bytes| bytes == fresh) {
        println!("{OBJECT} matches its source");
        return Ok(());
    }
    ensure!(
        !check,
        "{OBJECT} differs from its source: run `cargo xtask build-ebpf` and commit it"
    );
    fs::write(&committed, fresh)?;
    println!("wrote {OBJECT}");
    Ok(())
}

pub fn clippy() -> Result<()> {
    run(cargo_for_bpf("clippy")?.args(["--", "-D", "warnings"])).context(TOOLCHAIN_HELP)
}

fn cargo_for_bpf(subcommand: &str) -> Result<Command> {
    let sysroot = PathBuf::from(output(command("rustc").args(["--print", "sysroot"]))?);
    let sources = sysroot.join("lib/rustlib/src/rust");
    let resolved_sources = fs::canonicalize(&sources)
        .context("the sources of `core` are missing: run `rustup component add rust-src`")?;
    let cargo_home = env::var_os("CARGO_HOME")
        .map(PathBuf::from)
        .or_else(|| Some(env::home_dir()?.join(".cargo")))
        .context("cannot find cargo's home")?;

    // Version 3 of the instruction set has compare-and-swap. The programs read no registers, so
    // the architecture named here does not limit where they run.
    let mut flags = vec![
        "--cfg=bpf_target_arch=\"x86_64\"".to_owned(),
        "-Ctarget-cpu=v3".to_owned(),
        "-Clink-arg=--btf".to_owned(),
        // Without CAP_PERFMON, older verifiers also follow a loop's exit test the wrong way, as a
        // speculating CPU might, and then find the loop endless.
        "-Clink-arg=--unroll-loops".to_owned(),
    ];
    for (path, name) in [
        (root(), "/pdproxy"),
        (&cargo_home, "/cargo"),
        (&sources, "/rust"),
        (&resolved_sources, "/rust"),
    ] {
        flags.push(format!("--remap-path-prefix={}={name}", path.display()));
    }

    let mut cargo = cargo(&format!(
        "{subcommand} --locked --package pdproxy-ebpf --features programs --profile ebpf \
         --target {TARGET} -Z build-std=core"
    ));
    cargo
        .env("RUSTC_BOOTSTRAP", "1")
        .env("CARGO_ENCODED_RUSTFLAGS", flags.join("\x1f"));
    Ok(cargo)
}
