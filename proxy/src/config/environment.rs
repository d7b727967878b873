//! Any flag can come from a variable: `PDPROXY_KV_HOLD_SECS=90` means `--kv-hold-secs 90`. The
//! variables are turned into arguments before parsing, so that both get the same checks.

use std::{env, ffi::OsString};

use anyhow::{Result, bail};
use clap::{Arg, Command};

pub(super) fn variable_name(long_flag: &str) -> String {
    format!("PDPROXY_{}", long_flag.to_uppercase().replace('-', "_"))
}

pub(super) fn has_flag(arguments: &[OsString], long_flag: &str) -> bool {
    let flag = format!("--{long_flag}");
    arguments
        .iter()
        .any(|word| word.to_string_lossy().split('=').next() == Some(&flag))
}

/// The value of a flag's variable, if that is set.
pub(super) fn value_of(argument: &Arg) -> Option<String> {
    let variable = variable_name(argument.get_long()?);
    let value = env::var(&variable).ok()?;
    // A file with Windows line ends leaves a carriage return in each variable that it sets.
    let value = value.trim_end();
    // Kubernetes sets PDPROXY_PORT like this if the namespace has a Service named pdproxy.
    let is_service = variable.ends_with("_PORT") && value.starts_with("tcp://");
    // An empty key is passed on and refused, so that a missing secret cannot turn authentication off.
    let is_unset = value.is_empty() && !variable.ends_with("_KEY");
    (!is_service && !is_unset).then(|| value.to_owned())
}

/// Adds a flag for each variable that is set, unless the command line already has that flag.
pub(crate) fn add_flags(command: &Command, arguments: &mut Vec<OsString>) -> Result<()> {
    let mut added = Vec::new();
    for argument in command.get_arguments() {
        if let Some((long, value)) = argument.get_long().zip(value_of(argument))
            && !has_flag(arguments, long)
        {
            added.extend(to_arguments(
                argument,
                format!("--{long}"),
                &variable_name(long),
                &value,
            )?);
        }
    }
    arguments.extend(added.into_iter().map(OsString::from));
    Ok(())
}

/// Returns a warning for each `PDPROXY_` variable that sets no flag. A misspelt key is an error,
/// because the proxy would serve without it.
pub(super) fn check_unknown(command: &Command) -> Result<Vec<String>> {
    let flags = command.get_arguments().filter_map(Arg::get_long);
    let known: Vec<_> = flags.map(variable_name).collect();
    let letters = |name: &str| name.to_uppercase().replace(['_', '-', 'S'], "");
    let mut warnings = Vec::new();
    for (name, _) in env::vars_os() {
        let name = name.to_string_lossy().into_owned();
        if !name.starts_with("PDPROXY_") || known.contains(&name) || describes_a_service(&name) {
            continue;
        }
        let reason = match known.iter().find(|known| letters(known) == letters(&name)) {
            Some(meant) if meant.contains("_KEY") => bail!("{name} sets no flag: write {meant}"),
            Some(meant) => &format!("write {meant}"),
            None => "there is no such flag",
        };
        warnings.push(format!("{name} has no effect: {reason}"));
    }
    Ok(warnings)
}

/// Kubernetes sets variables like these for each Service whose name starts with `pdproxy`.
fn describes_a_service(name: &str) -> bool {
    ["_SERVICE_HOST", "_SERVICE_PORT", "_TCP", "_UDP"]
        .iter()
        .any(|part| name.contains(part))
        || env::var(name).is_ok_and(|value| value.starts_with("tcp://"))
}

fn to_arguments(argument: &Arg, flag: String, variable: &str, value: &str) -> Result<Vec<String>> {
    let max_values = argument.get_num_args().map(|range| range.max_values());
    Ok(match (argument.get_action().takes_values(), max_values) {
        (false, _) => match &*value.to_ascii_lowercase() {
            "1" | "true" | "yes" | "on" => vec![flag],
            "0" | "false" | "no" | "off" => Vec::new(),
            _ => bail!("{variable} must be true or false"),
        },

        (true, Some(2..)) => [flag]
            .into_iter()
            .chain(value.split_whitespace().map(str::to_owned))
            .collect(),
        (true, _) => vec![format!("{flag}={value}")],
    })
}
