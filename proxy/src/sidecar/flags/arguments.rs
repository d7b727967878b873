//! Gathers the sidecar's flags. The command line comes first, then the YAML, and then the variables.

use std::{collections::BTreeMap, env, ffi::OsString, fs, path::PathBuf};

use anyhow::{Context, Result, bail};
use clap::{Arg, ArgMatches, Command, CommandFactory, parser::ValueSource};
use serde_json::Value;

use super::declared::Flags;
use crate::config::{Config, environment};

/// The proxy's flags that a sidecar takes too.
const PROXY_FLAGS: [&str; 22] = [
    "access-log",
    "allow-unequal-tp",
    "assume-vllm-version",
    "client-timeout-secs",
    "disable-http2",
    "drain-timeout-secs",
    "ebpf",
    "first-token-timeout-secs",
    "kv-hold-secs",
    "log-format",
    "max-buffered-bytes",
    "max-concurrent-requests",
    "max-payload-size",
    "max-workers",
    "no-weights-probe",
    "pass-prompt-ids-from",
    "request-timeout-secs",
    "routing-headers",
    "shards",
    "stream-idle-timeout-secs",
    "worker-ca-path",
    "write-order",
];
/// Where a sidecar's default differs from the proxy's.
const OWN_DEFAULTS: [(&str, &str); 3] = [
    ("drain-timeout-secs", "60"),
    ("log-format", "json"),
    ("max-workers", "1024"),
];

fn proxy_flags() -> Vec<Arg> {
    let with_default = |flag: &Arg| {
        let long = flag.get_long().filter(|long| PROXY_FLAGS.contains(long))?;
        let flag = flag.clone().help_heading("The proxy's own flags");
        Some(match OWN_DEFAULTS.iter().find(|(name, _)| *name == long) {
            Some((_, value)) => flag.default_value(value),
            None => flag,
        })
    };
    let proxy = Config::command();
    proxy.get_arguments().filter_map(with_default).collect()
}

pub(crate) fn definition() -> Command {
    // As in Go, a switch is written `--name` or `--name=false`.
    let as_in_go = |flag: Arg| match flag.get_value_parser().type_id()
        == clap::value_parser!(bool).type_id()
    {
        true => flag
            .value_name("BOOL")
            .num_args(0..=1)
            .require_equals(true)
            .default_missing_value("true"),
        false => flag,
    };
    let command = Flags::command().bin_name("pdproxy sidecar");
    command.mut_args(as_in_go).args(proxy_flags())
}

/// Also returns a warning for each variable that is ignored. If a flag does not parse, clap prints
/// the error and exits the process.
pub(super) fn parse(words: Vec<OsString>) -> Result<(ArgMatches, Vec<String>)> {
    let (bare, mut warnings) = (definition().mut_args(|flag| flag.env(None)), Vec::new());
    // As in llm-d, a bad variable is no error. Kubernetes may have set it for a Service of that name.
    let command = definition().mut_args(|flag| {
        let Some((name, value)) = flag
            .get_env()
            .and_then(|name| Some((name, env::var_os(name)?)))
        else {
            return flag;
        };
        let word = format!(
            "--{}={}",
            flag.get_long().unwrap_or_default(),
            value.display()
        );
        match check_alone(&bare, &word) {
            _ if value.is_empty() => {}
            Ok(()) => return flag,
            Err(error) => warnings.push(format!("{} has no effect: {error}", name.display())),
        }
        flag.env(None)
    });
    let mut words = respell(&command, words);
    let given = bare.clone().get_matches_from(&words);
    if let Some((source, yaml)) = configuration(&given)? {
        let flags = flags_in_yaml(&bare, &given, &yaml).context(source)?;
        words.extend(flags.into_iter().map(OsString::from));
    }
    environment::add_flags(&Command::new("proxy").args(proxy_flags()), &mut words)?;
    Ok((command.get_matches_from(words), warnings))
}

/// Parses one flag by itself, so that the error can say where it came from.
fn check_alone(command: &Command, word: &str) -> Result<()> {
    let Err(error) = command.clone().try_get_matches_from(["", word]) else {
        return Ok(());
    };
    let message = error.to_string();
    let cause = message.lines().next().unwrap_or_default();
    bail!("{}", cause.trim_start_matches("error: "))
}

/// The words that pass [`PROXY_FLAGS`] on to the proxy.
pub(super) fn for_proxy(matches: &ArgMatches) -> Vec<String> {
    let word = |flag: &Arg| {
        let (id, long) = (flag.get_id().as_str(), flag.get_long()?);
        // Unless this is given, it follows from llm-d's flags.
        if long == "write-order" && matches.value_source(id) == Some(ValueSource::DefaultValue) {
            return None;
        }
        let value = matches.get_raw(id)?.next_back()?.to_string_lossy();
        if flag.get_action().takes_values() {
            Some(format!("--{long}={value}"))
        } else {
            matches.get_flag(id).then(|| format!("--{long}"))
        }
    };
    proxy_flags().iter().filter_map(word).collect()
}

fn find<'a>(command: &'a Command, name: &str) -> Option<&'a Arg> {
    command.get_arguments().find(|flag| {
        let aliases = flag.get_all_aliases().unwrap_or_default();
        flag.get_long() == Some(name) || aliases.contains(&name)
    })
}

/// Doubles the single dash that older releases allow, and drops what a template has left empty.
fn respell(command: &Command, words: Vec<OsString>) -> Vec<OsString> {
    let mut respelled = Vec::new();
    let mut words = words.into_iter().peekable();
    while let Some(word) = words.next() {
        let text = word.to_str().and_then(|text| text.strip_prefix('-'));
        let text = text.map_or("", |text| text.strip_prefix('-').unwrap_or(text));
        let (name, value) = text.split_once('=').unzip();
        let Some(flag) = find(command, name.unwrap_or(text)) else {
            respelled.extend((!word.is_empty()).then_some(word));
            continue;
        };
        let needs_value = flag.get_action().takes_values() && !flag.is_require_equals_set();
        let is_empty = match value {
            Some(value) => value.is_empty(),
            None => needs_value && words.next_if(|next| next.is_empty()).is_some(),
        };
        if !is_empty {
            respelled.push(format!("--{text}").into());
        }
    }
    respelled
}

/// The YAML, and how to name it in an error.
fn configuration(given: &ArgMatches) -> Result<Option<(String, String)>> {
    let Some(path) = given.get_one::<PathBuf>("configuration_file") else {
        let inline = given.get_one::<String>("configuration").cloned();
        return Ok(inline.map(|yaml| ("--configuration".to_owned(), yaml)));
    };
    let source = format!("--configuration-file {}", path.display());
    let yaml = fs::read_to_string(path).context(source.clone())?;
    Ok(Some((source, yaml)))
}

fn flags_in_yaml(command: &Command, given: &ArgMatches, yaml: &str) -> Result<Vec<String>> {
    let is_given = |id: &str| given.value_source(id) == Some(ValueSource::CommandLine);
    let keys: Option<BTreeMap<String, Value>> = serde_saphyr::from_str(yaml)?;
    let mut words = Vec::new();
    for (key, value) in keys.unwrap_or_default() {
        let flag = find(command, &key).filter(|_| !key.starts_with("configuration"));
        let flag = flag.with_context(|| format!("there is no key {key}"))?;
        let id = flag.get_id().as_str();
        if is_given(id) || (id == "model_server_port" && is_given("vllm_port")) {
            continue;
        }
        for item in value.as_array().cloned().unwrap_or(vec![value]) {
            let word = match item {
                // llm-d reads each of these as a key that was left out.
                Value::Null => continue,
                _ if item == "" || item == 0 => continue,
                Value::Bool(false) if !flag.get_action().takes_values() => continue,
                Value::Bool(true) => format!("--{key}"),
                Value::String(text) => format!("--{key}={text}"),
                Value::Bool(_) | Value::Number(_) => format!("--{key}={item}"),
                Value::Array(_) | Value::Object(_) => bail!("{key} must be a plain value"),
            };
            check_alone(command, &word).context(key.clone())?;
            words.push(word);
        }
    }
    Ok(words)
}
