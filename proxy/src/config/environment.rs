//! Flags from `PDPROXY_*` variables: `PDPROXY_KV_HOLD_SECS=90` is `--kv-hold-secs 90`.

use std::{env, ffi::OsString};

use anyhow::{Result, bail};
use clap::{Arg, Command};

/// Adds a flag for each variable whose flag is not given already.
pub(super) fn add_flags(command: &Command, arguments: &mut Vec<OsString>) -> Result<()> {
    let given: Vec<String> = arguments
        .iter()
        .map(|word| word.to_string_lossy().into_owned())
        .collect();
    for (argument, long) in command
        .get_arguments()
        .filter_map(|argument| Some((argument, argument.get_long()?)))
    {
        let (flag, variable) = (
            format!("--{long}"),
            format!("PDPROXY_{}", long.to_uppercase().replace('-', "_")),
        );
        let is_given = given
            .iter()
            .any(|word| word.split('=').next() == Some(&flag));
        match env::var(&variable) {
            // Kubernetes sets PDPROXY_PORT like this in every pod near a Service named pdproxy.
            Ok(value) if variable.ends_with("_PORT") && value.starts_with("tcp://") => {}
            Ok(value) if !is_given => arguments.extend(
                words(argument, flag, &variable, &value)?
                    .into_iter()
                    .map(OsString::from),
            ),
            _ => {}
        }
    }
    Ok(())
}

fn words(argument: &Arg, flag: String, variable: &str, value: &str) -> Result<Vec<String>> {
    let takes = argument.get_num_args().map(|range| range.max_values());
    Ok(match (argument.get_action().takes_values(), takes) {
        (false, _) => match &*value.to_ascii_lowercase() {
            "1" | "true" | "yes" | "on" => vec![flag],
            "" | "0" | "false" | "no" | "off" => Vec::new(),
            _ => bail!("{variable} must be true or false"),
        },
        // An empty key is an error rather than no key, so that a missing secret opens nothing.
        _ if value.is_empty() && !variable.ends_with("_KEY") => Vec::new(),
        (true, Some(2..)) => [flag]
            .into_iter()
            .chain(value.split_whitespace().map(str::to_owned))
            .collect(),
        (true, _) => vec![format!("{flag}={value}")],
    })
}
