//! Writes the configuration in force as TOML, with the origin of each value and without secrets.

use std::fmt::Write;

use clap::Arg;
use serde_json::json;

use super::{
    Config,
    command_line::definition,
    file::is_list,
    sources::{Origin, keys},
};

/// A string in JSON is one in TOML too.
fn literal(flag: &Arg, word: &str) -> String {
    let is_number = word
        .parse::<i64>()
        .is_ok_and(|number| number.to_string() == word);
    if is_number || !flag.get_action().takes_values() {
        word.to_owned()
    } else {
        json!(word).to_string()
    }
}

impl Config {
    pub fn to_toml(&self) -> String {
        let (command, mut text, mut heading) = (definition(), String::new(), None);
        for (key, flag) in keys(&command) {
            let (origin, words) = (self.sources.origin(flag), &self.sources.values[key]);
            if std::mem::replace(&mut heading, flag.get_help_heading()) != heading {
                let _ = writeln!(text, "\n## {}", heading.unwrap_or_default());
            }
            let is_secret = key.ends_with("api-key")
                || words
                    .iter()
                    .any(|word| word.contains("://") && word.contains('@'));
            let values: Vec<_> = words.iter().map(|word| literal(flag, word)).collect();
            let value = if is_list(flag) {
                format!("[{}]", values.join(", "))
            } else {
                values.concat()
            };
            let _ = match origin {
                Origin::Default if words.is_empty() => writeln!(text, "# {key} is not set"),
                Origin::Default => writeln!(text, "# {key} = {value}  # {origin}"),
                _ if is_secret => writeln!(text, "# {key} is hidden  # {origin}"),
                _ => writeln!(text, "{key} = {value}  # {origin}"),
            };
        }
        for (name, group) in &self.stated().groups {
            let _ = writeln!(
                text,
                "\n[groups.{}]\nweight = {}\nforce = {}",
                json!(name),
                group.weight,
                group.is_forced
            );
        }
        for (name, worker) in &self.stated().workers {
            let drain = if worker.moves_streams {
                json!("move")
            } else {
                json!(worker.is_drained)
            };
            let _ = writeln!(text, "\n[workers.{}]\ndrain = {drain}", json!(name));
            text.extend(
                worker
                    .group
                    .iter()
                    .map(|group| format!("group = {}\n", json!(group))),
            );
            text.extend(worker.weight.map(|weight| format!("weight = {weight}\n")));
        }
        text.trim_start().to_owned()
    }
}
