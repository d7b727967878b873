//! Reads the command line, and runs a subcommand or the proxy.

use std::{
    ffi::OsString,
    io::{self, Write},
    path::Path,
    process::ExitCode,
};

use anyhow::Result;
use clap::{Command, CommandFactory, Parser};

use crate::{
    commands::{
        check, completions, doctor, drain, groups, man_pages, probe, schema, status, undrain,
        worker_config,
    },
    config::Config,
    process::startup,
    sidecar::flags,
};

pub(crate) struct Subcommand {
    name: &'static str,
    pub definition: fn() -> Command,
    /// Takes the arguments from the subcommand's name on.
    run: fn(Vec<OsString>) -> Result<ExitCode>,
}

/// Completions, man pages and `docs/reference/flags.md` are made from this list. A test compares it with the
/// summary at the end of `--help`.
pub(crate) const SUBCOMMANDS: &[Subcommand] = &[
    Subcommand::new("completions", completions::Options::command, |words| {
        completions::run(&Parser::parse_from(words), whole_definition())
    }),
    Subcommand::new("doctor", doctor_definition, |words| {
        Config::load(words).map(|(config, _)| doctor::run(&config))
    }),
    Subcommand::new("drain", drain::Options::command, |words| {
        drain::run(&Parser::parse_from(words))
    }),
    Subcommand::new("groups", groups::Options::command, |words| {
        groups::run(&Parser::parse_from(words))
    }),
    Subcommand::new("man-pages", man_pages::Options::command, |words| {
        man_pages::run(&Parser::parse_from(words), whole_definition())
    }),
    Subcommand::new("probe", probe::Options::command, |words| {
        Ok(probe::run(&Parser::parse_from(words)))
    }),
    Subcommand::new("schema", schema::Options::command, |words| {
        schema::run(&Parser::parse_from(words))
    }),
    Subcommand::new("sidecar", flags::definition, run_sidecar),
    Subcommand::new("status", status::Options::command, |words| {
        status::run(&Parser::parse_from(words))
    }),
    Subcommand::new("undrain", undrain::Options::command, |words| {
        undrain::run(&Parser::parse_from(words))
    }),
    Subcommand::new("worker-config", worker_config::Options::command, |words| {
        worker_config::run(&Parser::parse_from(words))
    }),
];

impl Subcommand {
    const fn new(
        name: &'static str,
        definition: fn() -> Command,
        run: fn(Vec<OsString>) -> Result<ExitCode>,
    ) -> Self {
        Self {
            name,
            definition,
            run,
        }
    }
}

fn run_proxy(words: Vec<OsString>) -> Result<ExitCode> {
    let (config, warnings) = Config::load(words)?;
    if config.files.print_config {
        write!(io::stdout(), "{}", config.to_toml())?;
        Ok(ExitCode::SUCCESS)
    } else if config.files.check {
        check::run(&config, &warnings)
    } else {
        startup::run(config, &warnings)
    }
}

fn run_sidecar(words: Vec<OsString>) -> Result<ExitCode> {
    flags::load(words).and_then(|(config, warnings)| startup::run(config, &warnings))
}

fn doctor_definition() -> Command {
    Config::command()
        .name("pdproxy doctor")
        .about("Check what this node supports, and say how to fix what is missing")
        .after_help(None)
}

/// The proxy's flags and its subcommands as one tree. It only describes them, and parses nothing.
fn whole_definition() -> Command {
    let subcommands = SUBCOMMANDS.iter();
    Config::command()
        .after_help("Every flag can also come from a variable: PDPROXY_KV_HOLD_SECS=90 is --kv-hold-secs 90.")
        .disable_help_subcommand(true)
        .args_conflicts_with_subcommands(true)
        .subcommands(subcommands.map(|each| (each.definition)().name(each.name)))
}

/// The binary's entry point. It is not an API.
#[doc(hidden)]
pub fn main() -> ExitCode {
    let mut words: Vec<_> = std::env::args_os().collect();
    let is_named = |each: &&Subcommand| words.get(1).is_some_and(|word| word == each.name);
    // This is the entry point of llm-d's image, so a manifest needs no change but the image.
    let is_sidecar = words
        .first()
        .is_some_and(|program| Path::new(program).ends_with("pd-sidecar"));
    let result = match SUBCOMMANDS.iter().find(is_named) {
        _ if is_sidecar => run_sidecar(words),
        Some(subcommand) => (subcommand.run)(words.split_off(1)),
        None => run_proxy(words),
    };
    result.unwrap_or_else(|error| {
        eprintln!("error: {error:#}");
        ExitCode::FAILURE
    })
}
