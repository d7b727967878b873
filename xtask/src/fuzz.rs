//! Runs the cargo-fuzz targets in `tests/fuzz`.

use anyhow::{Context, Result};

use crate::shell::{self, cargo};

const TARGETS: [&str; 6] = ["body", "answer", "events", "zmtp", "registration", "hints"];
const MANIFEST: &str = "--manifest-path tests/fuzz/Cargo.toml";

#[derive(clap::Args)]
pub struct Options {
    /// Which targets to run [default: all]
    #[arg(value_parser = TARGETS)]
    targets: Vec<String>,
    /// How long to run each
    #[arg(long, default_value_t = 600)]
    seconds: u32,
}

pub fn run(options: &Options) -> Result<()> {
    let is_wanted = |target: &&str| {
        options.targets.is_empty() || options.targets.iter().any(|name| name == target)
    };
    for target in TARGETS.into_iter().filter(is_wanted) {
        // The parsers are safe Rust, so they need no sanitizer, and that lets this run on stable.
        let mut fuzz = cargo(&format!(
            "fuzz run --fuzz-dir tests/fuzz --sanitizer none {target} -- \
             -dict=tests/fuzz/words.dict -max_total_time={} -verbosity=0 -print_final_stats=1",
            options.seconds
        ));
        shell::run(&mut fuzz)
            .context("a target failed, or `cargo install cargo-fuzz` is needed")?;
    }
    Ok(())
}

pub fn lint() -> Result<()> {
    shell::run(&mut cargo(&format!("fmt {MANIFEST} --check")))?;
    let mut clippy = cargo(&format!("clippy --locked {MANIFEST} -- -D warnings"));
    shell::run(clippy.env("RUSTFLAGS", "--cfg fuzzing"))
}
