//! The Python environment under `target/` that tests, lints and benchmarks use.

use std::{fs, path::PathBuf};

use anyhow::{Context, Result};

use crate::shell::{command, root, run, target_dir};

/// Installs the environment unless it is current, and returns the folder of its programs.
pub fn environment() -> Result<PathBuf> {
    let requirements = root().join("tests/python/requirements.txt");
    let wanted = fs::read(&requirements)?;
    let home = target_dir().join("python");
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
    run(command(programs.join("ruff")).args(["check", "tests"]))?;
    run(command(programs.join("ruff")).args(["format", "--check", "tests"]))?;
    run(command(programs.join("mypy")).args(["--config-file", "tests/pyproject.toml"]))
}
