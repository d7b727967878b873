//! Gathers the sidecar's flags. The command line comes first, then the YAML, and then the variables.

use std::{collections::BTreeMap, env, ffi::OsString, fs, path::PathBuf};

use anyhow::{Context, Result, bail};
use clap::{
    Arg, ArgMatches, Command, CommandFactory, builder::BoolishValueParser, parser::ValueSource,
};
use serde_json::Value;

use super::{declared::Flags, proxy_flags};
use crate::config::environment;

pub(crate) fn definition() -> Command {
    let command = Flags::command().bin_name("pdproxy sidecar");
    command.mut_args(as_in_go).args(proxy_flags::arguments())
}

/// As in Go, a switch is written `--name` or `--name=false`.
fn as_in_go(flag: Arg) -> Arg {
    if flag.get_value_parser().type_id() != clap::value_parser!(bool).type_id() {
        return flag;
    }
    flag.value_parser(BoolishValueParser::new())
        .value_name("BOOL")
        .num_args(0..=1)
        .require_equals(true)
        .default_missing_value("true")
}

/// Also returns a warning for each variable that is ignored. If a flag does not parse, clap prints
/// the error and exits the process.
pub(super) fn parse(words: Vec<OsString>) -> Result<(ArgMatches, Vec<String>)> {
    let bare = definition().mut_args(|flag| flag.env(None));
    let mut warnings = Vec::new();
    // As in llm-d, a bad variable is no error. Kubernetes may have set it for a Service of that name.
    let command = definition().mut_args(|flag| {
        let variable = flag.get_env();
        let Some((name, value)) = variable.zip(variable.and_then(env::var_os)) else {
            return flag;
        };
        let long = flag.get_long().unwrap_or_default();
        match check_alone(&bare, &format!("--{long}={}", value.display())) {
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
    let proxy = Command::new("proxy").args(proxy_flags::arguments());
    environment::add_flags(&proxy, &mut words)?;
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
