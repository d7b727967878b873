//! `pdproxy probe` asks one process, chosen by name, whether it is ready or alive.

use std::{io::Read, os::unix::net::UnixStream, process::ExitCode, time::Duration};

use clap::{Parser, ValueEnum};

use super::exit_code;
use crate::process::instance;

/// Exit 0 if the pdproxy that was started with this --instance passes the check.
#[derive(Parser)]
#[command(name = "pdproxy probe")]
pub(crate) struct Options {
    /// What to check
    #[arg(default_value = "readiness")]
    check: Check,
    /// The name that the process was started with
    #[arg(long, value_name = "NAME", env = "PDPROXY_INSTANCE")]
    instance: String,
}

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
enum Check {
    /// It has taken the ports and has a usable pair
    Readiness,
    /// It answers
    Liveness,
}

pub(crate) fn run(options: &Options) -> ExitCode {
    let ask = || {
        let stream = UnixStream::connect_addr(&instance::address(&options.instance)?)?;
        stream.set_read_timeout(Some(Duration::from_secs(2)))?;
        std::io::read_to_string(stream.take(instance::MAX_ANSWER))
    };
    let answer = ask();
    match &answer {
        Ok(answer) => println!("{answer}"),
        Err(error) => println!("no answer from {}: {error}", options.instance),
    }
    exit_code(answer.is_ok_and(|text| text == instance::READY || options.check == Check::Liveness))
}
