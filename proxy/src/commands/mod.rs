//! The subcommands, which inspect a node or a running proxy, call its worker API, print workers'
//! settings, or describe the command line to a shell or to `man`.

mod admin;
pub(crate) mod check;
pub(crate) mod completions;
pub(crate) mod doctor;
pub(crate) mod drain;
pub(crate) mod groups;
pub(crate) mod man_pages;
mod port_ranges;
pub(crate) mod probe;
pub(crate) mod schema;
pub(crate) mod status;
pub(crate) mod undrain;
pub(crate) mod worker_config;

use std::process::ExitCode;

fn exit_code(has_passed: bool) -> ExitCode {
    if has_passed {
        ExitCode::SUCCESS
    } else {
        ExitCode::FAILURE
    }
}
