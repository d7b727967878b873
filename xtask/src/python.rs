//! The Python environments under `target/`.

use std::{fs, path::PathBuf};

use anyhow::{Context, Result};

use crate::shell::{command, root, run, target_dir};

const SETTINGS: &str = "tests/pyproject.toml";

/// The programs that tests, lints and benchmarks use.
pub fn environment() -> Result<PathBuf> {
    install("tests/python/requirements.txt", "python")
}

/// Installs an environment unless it is current, and returns the folder of its programs.
pub fn install(requirements: &str, folder: &str) -> Result<PathBuf> {
    let requirements = root().join(requirements);
    let wanted = fs::read(&requirements)?;
    let home = target_dir().join(folder);
    let stamp = home.join("installed.txt");
    if fs::read(&stamp).ok().as_ref() != Some(&wanted) {
        eprintln!("installing Python packages into {}", home.display());
        run(command("python3")
            .args(["-m", "venv", "--clear"])
            .arg(&home))
        .context("Python 3 with venv is needed")?;
        run(command(home.join("bin/pip"))
            .args(["install", "--quiet", "--requirement"])
            .arg(requirements))?;
        fs::write(stamp, wanted)?;
    }
    Ok(home.join("bin"))
}

pub fn lint() -> Result<()> {
    let programs = environment()?;
    for check in [&["check"][..], &["format", "--check"]] {
        run(command(programs.join("ruff")).args(check).args([
            "--config",
            SETTINGS,
            "tests",
            "deploy/python",
        ]))?;
    }
    run(command(programs.join("mypy")).args(["--config-file", SETTINGS]))
}
