//! `pdproxy drain` has every daemon stop using a worker, and can wait until the worker is idle.

use std::{
    io::{self, Write},
    process::ExitCode,
    thread,
    time::{Duration, Instant},
};

use anyhow::{Result, bail, ensure};
use clap::Parser;

use super::admin::{self, message_in};
use crate::config;

const ASK_EVERY: Duration = Duration::from_millis(200);

const NOT_MOVED: &str = "the daemon runs without --resume-streams, so its streams are not moved";

/// Have every daemon stop sending requests to a worker, until it restarts or leaves the fleet.
#[derive(Parser)]
#[command(name = "pdproxy drain")]
pub(crate) struct Options {
    /// The worker's URL, or its HOST:PORT
    #[arg(value_name = "WORKER")]
    worker: String,
    /// Return only when no request needs the worker any more
    #[arg(long)]
    wait: bool,
    /// Move its open streams to other workers, at daemons that have --resume-streams
    #[arg(id = "move", long)]
    moves: bool,
    /// Longest wait, after which the exit status is 1
    #[arg(id = "timeout-secs", long, value_name = "SECS", default_value = "600", value_parser = config::seconds)]
    timeout: Duration,
    /// Keep the worker drained after its restart, until it is undrained
    #[arg(long)]
    until_undrained: bool,
    #[command(flatten)]
    admin: admin::Flags,
}

pub(crate) fn run(options: &Options) -> Result<ExitCode> {
    let (worker, give_up) = (&options.worker, Instant::now() + options.timeout);
    let until = if options.until_undrained {
        "undrain"
    } else {
        "restart"
    };
    let route = admin::worker_route(
        worker,
        &format!("drain?until={until}&move={}", options.moves),
    );
    let client = options.admin.client()?;
    let mut is_drained = false;
    loop {
        let waiting_for = match client.send("POST", &route, "") {
            Ok((200, body)) => {
                if options.moves && !is_drained && body["resumes_streams"] != true {
                    let _ = writeln!(io::stderr(), "warning: {NOT_MOVED}");
                }
                if !options.wait || body["may_stop"] == true {
                    break;
                }
                ensure!(
                    body["may_stop"] == false,
                    "the daemon is too old to say when a worker may be stopped"
                );
                is_drained = true;
                format!("its load is {}", body["load"])
            }
            // The worker has left the fleet.
            Ok((404, _)) if is_drained => break,
            // One process is replacing another.
            Ok((503, body)) => message_in(&body),
            Err(error) if is_drained => format!("{error:#}"),
            Ok((_, body)) => bail!("{}", message_in(&body)),
            Err(error) => return Err(error),
        };
        ensure!(
            Instant::now() < give_up,
            "--timeout-secs has passed, and {worker} may not be stopped yet: {waiting_for}"
        );
        thread::sleep(ASK_EVERY);
    }
    let outcome = if options.wait {
        "may be stopped"
    } else {
        "is drained"
    };
    // A hook's output may be closed, which is no failure.
    let _ = writeln!(io::stdout(), "{worker} {outcome}");
    Ok(ExitCode::SUCCESS)
}
