//! The subcommands, which inspect a node or a running proxy, drain a worker, print workers'
//! settings, or describe the command line to a shell or to `man`.

pub(crate) mod completions;
pub(crate) mod doctor;
pub(crate) mod drain;
pub(crate) mod man_pages;
mod port_ranges;
pub(crate) mod probe;
pub(crate) mod status;
pub(crate) mod worker_config;

use std::process::ExitCode;

fn exit_code(has_passed: bool) -> ExitCode {
    if has_passed {
        ExitCode::SUCCESS
    } else {
        ExitCode::FAILURE
    }
}
