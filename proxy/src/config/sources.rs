//! Combines the command line, the variables and the file, in that order of precedence, and notes where each flag's
//! value came from.

use std::{collections::BTreeMap, env, ffi::OsString, fmt};

use anyhow::{Error, anyhow};
use clap::{Arg, ArgMatches, Command, error::ErrorKind};

use super::{
    environment,
    file::{File, NOT_KEYS, flag_named, problem_in},
};

#[derive(Clone, Default)]
pub(crate) struct Sources {
    /// The command line.
    pub(super) typed: Vec<OsString>,
    pub(super) file: Option<File>,
    /// By the flag's name.
    pub(super) values: BTreeMap<String, Vec<String>>,
}

/// It holds keys.
impl fmt::Debug for Sources {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Sources").finish_non_exhaustive()
    }
}

pub(super) enum Origin {
    Flag,
    Variable(String),
    File(String),
    Default,
}

impl fmt::Display for Origin {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Flag => "the command line",
            Self::Variable(place) | Self::File(place) => place,
            Self::Default => "the default",
        })
    }
}

/// The flags that have an effect and can be in a file, with their names.
pub(super) fn keys(command: &Command) -> impl Iterator<Item = (&str, &Arg)> {
    let shown = command.get_arguments().filter(|flag| !flag.is_hide_set());
    let named = shown.filter_map(|flag| Some((flag.get_long()?, flag)));
    named.filter(|(name, _)| !NOT_KEYS.contains(name))
}

impl Sources {
    pub(super) fn origin(&self, flag: &Arg) -> Origin {
        let name = flag.get_long().unwrap_or_default();
        let own = environment::value_of(flag).map(|_| environment::variable_name(name));
        let other = flag.get_env().filter(|name| env::var_os(name).is_some());
        let in_file = |file: &File| Some(file.place_of(file.flags.get(name)?.line));
        if environment::has_flag(&self.typed, name) {
            Origin::Flag
        } else if let Some(variable) = own.or(other.map(|name| name.display().to_string())) {
            Origin::Variable(variable)
        } else {
            self.file
                .as_ref()
                .and_then(in_file)
                .map_or(Origin::Default, Origin::File)
        }
    }

    /// Returns a warning for each key that a flag or a variable overrides.
    pub(super) fn add_file(&self, command: &Command, arguments: &mut Vec<OsString>) -> Vec<String> {
        let mut warnings = Vec::new();
        for (key, entry) in self.file.iter().flat_map(|file| &file.flags) {
            match flag_named(command, key).map(|flag| self.origin(flag)) {
                Some(Origin::File(_)) | None => {
                    arguments.extend(entry.arguments.iter().map(OsString::from))
                }
                Some(other) => warnings.push(format!(
                    "`{key}` in --config has no effect: {other} overrides it"
                )),
            }
        }
        warnings
    }

    pub(super) fn note_values(&mut self, command: &Command, matches: &ArgMatches) {
        for (name, flag) in keys(command) {
            let values = matches
                .get_raw(flag.get_id().as_str())
                .into_iter()
                .flatten();
            let values = values.map(|value| value.display().to_string());
            self.values.insert(name.to_owned(), values.collect());
        }
    }

    /// Adds a line of the file to an error about flags that do not go together, if one of them is there.
    pub(super) fn locate(&self, command: &Command, error: Error) -> Error {
        let is_of_several = |kind| {
            matches!(
                kind,
                ErrorKind::ArgumentConflict | ErrorKind::MissingRequiredArgument
            )
        };
        let (text, problem) = match error.downcast_ref::<clap::Error>() {
            Some(error) if is_of_several(error.kind()) => (error.to_string(), problem_in(error)),
            Some(_) => return error,
            None => (format!("{error:#}"), format!("{error:#}")),
        };
        let words = text.split(|c: char| !c.is_alphanumeric() && c != '-');
        let flags = words.filter_map(|word| flag_named(command, word.strip_prefix("--")?));
        let mut origins = flags.map(|flag| self.origin(flag));
        match origins.find(|origin| matches!(origin, Origin::File(_))) {
            Some(place) => anyhow!("{place}: {problem}"),
            None => error,
        }
    }
}
