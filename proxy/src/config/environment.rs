//! Any flag can come from a variable: `PDPROXY_KV_HOLD_SECS=90` means `--kv-hold-secs 90`. The
//! variables are turned into arguments before parsing, so that both get the same checks.

use std::{env, ffi::OsString};

use anyhow::{Result, bail};
use clap::{Arg, Command};

pub(super) fn variable_name(long_flag: &str) -> String {
    format!("PDPROXY_{}", long_flag.to_uppercase().replace('-', "_"))
}

/// Adds a flag for each variable that is set, unless the command line already has that flag.
pub(super) fn add_flags(command: &Command, arguments: &mut Vec<OsString>) -> Result<()> {
    let given: Vec<String> = arguments
        .iter()
        .map(|word| word.to_string_lossy().into_owned())
        .collect();
    for (argument, long) in command
        .get_arguments()
        .filter_map(|argument| Some((argument, argument.get_long()?)))
    {
        let (flag, variable) = (format!("--{long}"), variable_name(long));
        let is_given = given
            .iter()
            .any(|word| word.split('=').next() == Some(&flag));
        match env::var(&variable) {
            // Kubernetes sets PDPROXY_PORT like this if the namespace has a Service named pdproxy.
            Ok(value) if variable.ends_with("_PORT") && value.starts_with("tcp://") => {}
            Ok(value) if !is_given => arguments.extend(
                to_arguments(argument, flag, &variable, &value)?
                    .into_iter()
                    .map(OsString::from),
            ),
            _ => {}
        }
    }
    Ok(())
}

fn to_arguments(argument: &Arg, flag: String, variable: &str, value: &str) -> Result<Vec<String>> {
    let max_values = argument.get_num_args().map(|range| range.max_values());
    Ok(match (argument.get_action().takes_values(), max_values) {
        (false, _) => match &*value.to_ascii_lowercase() {
            "1" | "true" | "yes" | "on" => vec![flag],
            "" | "0" | "false" | "no" | "off" => Vec::new(),
            _ => bail!("{variable} must be true or false"),
        },
        // An empty variable counts as unset. An empty key is passed on and refused instead, so that
        // a missing secret cannot turn authentication off.
        _ if value.is_empty() && !variable.ends_with("_KEY") => Vec::new(),
        (true, Some(2..)) => [flag]
            .into_iter()
            .chain(value.split_whitespace().map(str::to_owned))
            .collect(),
        (true, _) => vec![format!("{flag}={value}")],
    })
}
