//! `Config` gathers every group of flags into one command line. Loading it also checks the flags
//! against each other, so that a mistake stops the proxy before it opens a port.

use std::{collections::BTreeMap, ffi::OsString, path::PathBuf};

use anyhow::{Context, Result};
use clap::{Command, CommandFactory, FromArgMatches, Parser};

use super::{
    Breaker, Deadlines, HealthChecks, RetryFlags, Routing, SidecarSettings, Sources, Stated,
    Telemetry, Workers, compat, compat_variables, environment,
    file::File,
    flags::{Access, Files, Kubernetes, Limits, Peers, Serving, Takeover, Tenancy, Xdp},
};
use crate::net::networks;

/// The node-level data plane for disaggregated vLLM.
#[derive(Debug, Parser)]
#[command(name = "pdproxy", version, args_override_self = true, after_help = OTHER_COMMANDS)]
pub(crate) struct Config {
    #[command(flatten, next_help_heading = "Files")]
    pub files: Files,
    #[command(flatten, next_help_heading = "Serving")]
    pub serving: Serving,
    #[command(flatten, next_help_heading = "Workers")]
    pub workers: Workers,
    #[command(flatten, next_help_heading = "Kubernetes")]
    pub kubernetes: Kubernetes,
    #[command(flatten, next_help_heading = "Peers")]
    pub peers: Peers,
    #[command(flatten, next_help_heading = "Routing")]
    pub routing: Routing,
    #[command(flatten, next_help_heading = "Deadlines")]
    pub deadlines: Deadlines,
    #[command(flatten, next_help_heading = "Retries")]
    pub retries: RetryFlags,
    #[command(flatten, next_help_heading = "Ejection")]
    pub breaker: Breaker,
    #[command(flatten, next_help_heading = "Health checks")]
    pub health: HealthChecks,
    #[command(flatten, next_help_heading = "Limits")]
    pub limits: Limits,
    #[command(flatten, next_help_heading = "Keys and TLS")]
    pub access: Access,
    #[command(flatten, next_help_heading = "Tenants")]
    pub tenancy: Tenancy,
    #[command(flatten, next_help_heading = "Logs, metrics and traces")]
    pub telemetry: Telemetry,
    #[command(flatten, next_help_heading = "Upgrades")]
    pub takeover: Takeover,
    #[command(flatten, next_help_heading = "XDP")]
    pub xdp: Xdp,
    /// Present in `pdproxy sidecar`.
    #[arg(skip)]
    pub sidecar: Option<SidecarSettings>,
    #[arg(skip)]
    pub(super) sources: Sources,
}

const OTHER_COMMANDS: &str = "\
Other commands:
  pdproxy completions       Print a shell's completion script
  pdproxy doctor [OPTIONS]  Check what this node supports, and say how to fix what is missing
  pdproxy drain WORKER      Stop sending requests to a worker, and wait until it may be stopped
  pdproxy groups            List the groups of workers, or set their weights
  pdproxy man-pages FOLDER  Write the man pages
  pdproxy probe             Ask one process whether it is ready or alive
  pdproxy schema            Print the JSON Schema of --config, for editors
  pdproxy sidecar           Stand in for llm-d's routing sidecar in a decode pod
  pdproxy status            Print a running proxy's workers as a table
  pdproxy undrain WORKER    Send requests to a drained worker again
  pdproxy worker-config     Print workers' MoRI-IO or KV event settings, with ports that do not collide

Every flag can also come from a variable: PDPROXY_KV_HOLD_SECS=90 is --kv-hold-secs 90.";

/// `--help` opens with these, and `-h` shows no others.
const MOST_NEEDED: [&str; 10] = [
    "vllm-pd-disaggregation",
    "kv-connector",
    "prefill",
    "decode",
    "vllm-discovery-address",
    "worker-urls",
    "host",
    "port",
    "config",
    "state-file",
];

/// The proxy's flags, and those of vllm-router that it only recognizes.
pub(super) fn definition() -> Command {
    Config::command().args(compat::arguments())
}

fn with_short_help(command: Command) -> Command {
    command.mut_args(|flag| {
        match MOST_NEEDED
            .iter()
            .position(|&name| flag.get_long() == Some(name))
        {
            Some(place) => flag.help_heading(None).display_order(place),
            None => flag.hide_short_help(true),
        }
    })
}

impl Config {
    /// Reads the arguments, the environment and the file, and also returns a warning for each flag that has
    /// no effect. If a flag does not parse, clap prints the error and exits the process.
    pub fn load(typed: Vec<OsString>) -> Result<(Self, Vec<String>)> {
        let (command, mut arguments) = (definition(), typed.clone());
        environment::add_flags(&command, &mut arguments)?;
        // A flag may need another that only the file has.
        let lenient = with_short_help(command.clone())
            .ignore_errors(true)
            .get_matches_from(arguments);
        let file = lenient
            .get_one::<PathBuf>("config")
            .map(|path| File::read(path, &command));
        let sources = Sources {
            typed,
            file: file.transpose()?,
            ..Sources::default()
        };
        Self::from_sources(sources).map_err(|error| match error.downcast::<clap::Error>() {
            Ok(error) => error.exit(),
            Err(error) => error,
        })
    }

    pub(super) fn from_sources(sources: Sources) -> Result<(Self, Vec<String>)> {
        let command = definition();
        Self::parse_and_check(&command, sources.clone())
            .map_err(|error| sources.locate(&command, error))
    }

    /// What the file says about groups and workers.
    pub fn stated(&self) -> &Stated {
        static NOTHING: Stated = Stated {
            groups: BTreeMap::new(),
            workers: BTreeMap::new(),
        };
        self.sources
            .file
            .as_ref()
            .map_or(&NOTHING, |file| &file.stated)
    }

    fn parse_and_check(command: &Command, mut sources: Sources) -> Result<(Self, Vec<String>)> {
        let mut arguments = sources.typed.clone();
        environment::add_flags(command, &mut arguments)?;
        let overridden = sources.add_file(command, &mut arguments);
        let unknown_variables = environment::check_unknown(command)?;
        let matches = command.clone().try_get_matches_from(arguments)?;
        sources.note_values(command, &matches);
        let mut config = Self {
            sources,
            ..Self::from_arg_matches(&matches)?
        };
        let workers = &mut config.workers;
        if workers.discovery_allow.is_empty() && workers.vllm_discovery_address.is_some() {
            workers.discovery_allow = networks::of_this_host()
                .context("cannot list this host's networks: give --discovery-allow")?;
        }
        config.serving.check()?;
        let lacks_worker_key = config.workers.disaggregated && !config.access.has_worker_key();
        let warnings = [
            unknown_variables,
            overridden,
            compat::check(&matches)?,
            compat_variables::check(lacks_worker_key)?,
            config.peers.check(&config.kubernetes)?,
            config.workers.check()?,
            config.kubernetes.check(&config.workers)?,
            config.routing.check(config.workers.disaggregated),
        ]
        .concat();
        Ok((config, warnings))
    }

    pub fn for_plain_workers(flags: &str) -> Self {
        Self::parse_from(["pdproxy"].into_iter().chain(flags.split_whitespace()))
    }

    #[cfg(any(test, fuzzing))]
    pub fn for_test(flags: &str) -> Self {
        let required = "pdproxy --vllm-pd-disaggregation --kv-connector moriio \
                        --vllm-discovery-address 127.0.0.1:0";
        Self::parse_from(required.split_whitespace().chain(flags.split_whitespace()))
    }
}
