//! Builds the proxy with profile-guided optimization.
//!
//! Each build records its own profile, so none is committed and none can go stale.

use std::{
    collections::HashSet,
    fs,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, ensure};
use object::{Object, ObjectSymbol, SymbolKind};

use crate::shell::{cargo, command, output, run, target_dir};

pub fn build() -> Result<()> {
    let (home, profile) = (target_dir().join("pgo"), record()?);
    let optimized = Compiler::find()?.build(&home, "profile-use", &profile)?;
    check_applied(&profile, &optimized)?;
    let binary = home.join("pdproxy");
    fs::copy(optimized, &binary)?;
    println!("built {}", binary.display());
    Ok(())
}

/// Builds an instrumented proxy and sends it requests. Returns the profile.
pub fn record() -> Result<PathBuf> {
    let home = target_dir().join("pgo");
    let (samples, profile) = (home.join("samples"), home.join("pdproxy.profdata"));
    let compiler = Compiler::find()?;
    let profdata = compiler.profdata()?;
    if samples.exists() {
        fs::remove_dir_all(&samples)?;
    }

    let instrumented = compiler.build(&home, "profile-generate", &samples)?;
    let train =
        "run --locked --profile tools --package pdproxy-testkit --bin pdproxy-train -- --proxy";
    run(cargo(train).arg(instrumented))?;
    run(command(profdata)
        .args(["merge", "--output"])
        .args([&profile, &samples]))?;
    Ok(profile)
}

/// A profile knows functions by their symbols, whose hashes depend on Cargo's settings. The compiler
/// says nothing if none of them matches.
pub fn check_applied(profile: &Path, binary: &Path) -> Result<()> {
    let mut show = command(Compiler::find()?.profdata()?);
    let listing = output(show.args(["show", "--all-functions"]).arg(profile))?;
    let profiled: HashSet<_> = listing.split([' ', ';', ':']).collect();
    let bytes = fs::read(binary)?;
    let file = object::File::parse(&*bytes)?;
    let functions = file.symbols().filter(|it| it.kind() == SymbolKind::Text);
    let names = functions.filter_map(|function| function.name().ok());
    let own: Vec<_> = names.filter(|name| name.contains("pdproxy")).collect();
    let known = own.iter().filter(|&name| profiled.contains(name)).count();
    let share = format!(
        "the profile has {known} of the proxy's {} functions",
        own.len()
    );
    ensure!(known * 2 > own.len(), "{share}, so it is of another build");
    println!("{share}");
    Ok(())
}

struct Compiler {
    host: String,
    llvm_release: String,
}

impl Compiler {
    fn find() -> Result<Self> {
        let about = output(command("rustc").arg("-vV"))?;
        let field = |name| {
            let value = about.lines().find_map(|line| line.strip_prefix(name));
            let value = value.and_then(|value| value.split('.').next());
            value.map(str::to_owned).context("rustc -vV lacks a line")
        };
        Ok(Self {
            host: field("host: ")?,
            llvm_release: field("LLVM version: ")?,
        })
    }

    /// The profile's format changes between releases of LLVM, so this must be of the compiler's.
    fn profdata(&self) -> Result<PathBuf> {
        let sysroot = output(command("rustc").args(["--print", "sysroot"]))?;
        let debians = format!("llvm-profdata-{}", self.llvm_release);
        let rustups = format!("{sysroot}/lib/rustlib/{}/bin/llvm-profdata", self.host);
        let works = |program: &&String| output(command(program).args(["merge", "--help"])).is_ok();
        let found = [&rustups, &debians]
            .into_iter()
            .find(works)
            .map(PathBuf::from);
        found.with_context(|| format!("{debians} or `rustup component add llvm-tools` is needed"))
    }

    /// Naming the target keeps the option away from build scripts. Returns the binary.
    fn build(&self, home: &Path, option: &str, path: &Path) -> Result<PathBuf> {
        run(cargo("build --locked --release --package pdproxy")
            .args(["--target", &self.host, "--target-dir"])
            .arg(home)
            // maturin sets this for Zig, and it changes the symbols. Zig itself cannot link an
            // instrumented binary.
            .arg("-Ztarget-applies-to-host")
            .env("CARGO_TARGET_APPLIES_TO_HOST", "false")
            .env("RUSTC_BOOTSTRAP", "1")
            // Only Cargo may act as a nightly, because such a compiler names symbols differently.
            .args(["--config", "env.RUSTC_BOOTSTRAP.value='-1'"])
            .args(["--config", "env.RUSTC_BOOTSTRAP.force=true"])
            .env(
                "CARGO_ENCODED_RUSTFLAGS",
                format!("-C{option}={}", path.display()),
            ))?;
        Ok(home.join(&self.host).join("release/pdproxy"))
    }
}
