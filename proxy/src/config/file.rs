//! Parses `--config`. Its keys become arguments, so that they get the checks that flags do. An error names its
//! line, and quotes no secret.

use std::{
    collections::BTreeMap,
    fs,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, anyhow};
use clap::{Arg, ArgAction, Command, error::ErrorKind};
use toml::{Spanned, Value};

use super::stated::{self, Stated};

/// These say what to do with a file, so they cannot be in it.
pub(super) const NOT_KEYS: [&str; 3] = ["config", "check", "print-config"];
/// How alike a known key must be to be suggested, from 0 to 1.
const LEAST_LIKENESS: f64 = 0.7;

#[derive(Clone)]
pub(super) struct File {
    pub path: PathBuf,
    pub flags: BTreeMap<String, Entry>,
    pub stated: Stated,
    pub text: String,
}

#[derive(Clone)]
pub(super) struct Entry {
    pub line: usize,
    pub arguments: Vec<String>,
}

/// A problem, at this many bytes into the file.
pub(super) struct Mistake(pub usize, pub String);

impl From<toml::de::Error> for Mistake {
    fn from(error: toml::de::Error) -> Self {
        let place = error.span().map_or(0, |span| span.start);
        Self(place, error.message().to_owned())
    }
}

impl File {
    pub fn read(path: &Path, command: &Command) -> Result<Self> {
        let text =
            fs::read_to_string(path).with_context(|| format!("--config {}", path.display()))?;
        let line_at = |place| {
            1 + text
                .bytes()
                .take(place)
                .filter(|&byte| byte == b'\n')
                .count()
        };
        let parse = || {
            let (mut flags, folder) = (BTreeMap::new(), path.parent().unwrap_or(path));
            for (key, value) in toml::from_str::<BTreeMap<Spanned<String>, Value>>(&text)? {
                let (place, key) = (key.span().start, key.into_inner());
                if !stated::TABLES.contains(&&*key) {
                    let arguments = to_arguments(command, &key, &value, folder);
                    let arguments = arguments.map_err(|problem| Mistake(place, problem))?;
                    flags.insert(
                        key,
                        Entry {
                            line: line_at(place),
                            arguments,
                        },
                    );
                }
            }
            Ok(Self {
                path: path.to_owned(),
                flags,
                stated: Stated::parse(&text, command, line_at)?,
                text: text.clone(),
            })
        };
        parse().map_err(|Mistake(place, problem)| {
            anyhow!("{}, line {}: {problem}", path.display(), line_at(place))
        })
    }

    pub fn place_of(&self, line: usize) -> String {
        format!("{}, line {line}", self.path.display())
    }
}

pub(super) fn flag_named<'a>(command: &'a Command, name: &str) -> Option<&'a Arg> {
    command
        .get_arguments()
        .find(|flag| flag.get_long() == Some(name))
}

pub(super) fn is_list(flag: &Arg) -> bool {
    matches!(flag.get_action(), ArgAction::Append)
}

pub(super) fn unknown_key<'a>(key: &str, known: impl Iterator<Item = &'a str>) -> String {
    let plain = key.trim_start_matches('-').to_lowercase().replace('_', "-");
    let scored = known.map(|name| (strsim::jaro(&plain, name), name));
    match scored.max_by(|one, other| one.0.total_cmp(&other.0)) {
        Some((LEAST_LIKENESS.., nearest)) => {
            format!("there is no key `{key}`: the nearest is `{nearest}`")
        }
        // It may be a secret that was pasted in the wrong place.
        _ => "there is no such key".to_owned(),
    }
}

/// What clap says, in one line and without its usage.
pub(super) fn problem_in(error: &clap::Error) -> String {
    let text = error.to_string();
    let lines = text.trim_start_matches("error: ").lines();
    let lines: Vec<_> = lines
        .map(str::trim)
        .take_while(|line| !line.is_empty())
        .collect();
    lines.join(" ")
}

fn to_arguments(
    command: &Command,
    key: &str,
    value: &Value,
    folder: &Path,
) -> Result<Vec<String>, String> {
    let Some(flag) = flag_named(command, key) else {
        let flags = command.get_arguments().filter_map(Arg::get_long);
        return Err(unknown_key(key, flags.chain(stated::TABLES)));
    };
    if NOT_KEYS.contains(&key) {
        return Err(format!("--{key} belongs on the command line"));
    }
    let (bare, count) = (format!("--{key}"), flag.get_num_args().unwrap_or_default());
    let may_be_bare = !flag.get_action().takes_values() || count.min_values() == 0;
    let is_path = flag
        .get_value_names()
        .is_some_and(|names| names == ["PATH"])
        && key != "health-check-endpoint";
    let values = match value {
        Value::Boolean(is_on) if may_be_bare => return Ok(Vec::from_iter(is_on.then_some(bare))),
        _ if !flag.get_action().takes_values() => return Err(format!("`{key}` is true or false")),
        Value::Array(none) if none.is_empty() && may_be_bare => return Ok(vec![bare]),
        Value::Array(values) if is_list(flag) => values,
        one => std::slice::from_ref(one),
    };
    let mut arguments = Vec::new();
    for value in values {
        let text = match value {
            Value::String(path) if is_path => folder.join(path).display().to_string(),
            Value::String(text) => text.clone(),
            Value::Integer(number) => number.to_string(),
            Value::Float(number) => number.to_string(),
            other => {
                return Err(format!(
                    "`{key}` takes text or a number, and not this {}",
                    other.type_str()
                ));
            }
        };
        match count.max_values() {
            1 => arguments.push(format!("{bare}={text}")),
            _ => arguments.extend(text.split_whitespace().map(|word| format!("{bare}={word}"))),
        }
    }
    let alone = [String::new()].into_iter().chain(arguments.clone());
    match command.clone().try_get_matches_from(alone) {
        Err(error) if error.kind() != ErrorKind::MissingRequiredArgument => Err(problem_in(&error)),
        _ => Ok(arguments),
    }
}
