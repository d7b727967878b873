//! Describes `--config` as a JSON Schema, for editors.

use clap::Arg;
use serde_json::{Map, Value, json};

use super::{command_line::definition, file::is_list, reload::is_live, sources::keys};

fn of_flag(key: &str, flag: &Arg) -> Value {
    let choices = flag.get_possible_values();
    let choices: Vec<_> = choices
        .iter()
        .flat_map(|choice| choice.get_name_and_aliases())
        .collect();
    // A time or a size is a number, or text with a unit.
    let one = json!({"type": ["string", "number"]});
    let mut schema = if !flag.get_action().takes_values() {
        json!({"type": "boolean"})
    } else if !choices.is_empty() {
        json!({"enum": choices})
    } else if is_list(flag) {
        json!({"type": ["array", "string"], "items": one})
    } else {
        one
    };
    let help = flag.get_help().map(ToString::to_string).unwrap_or_default();
    let defaults = flag.get_default_values().iter();
    let defaults: String = defaults
        .map(|value| format!(" {}", value.display()))
        .collect();
    let default = if defaults.is_empty() {
        defaults
    } else {
        format!(" Default:{defaults}.")
    };
    let change = if is_live(key) {
        "applies at once"
    } else {
        "needs a takeover"
    };
    schema["description"] = format!("{help}.{default} A change {change}.").into();
    schema
}

pub(crate) fn schema() -> Value {
    let command = definition();
    let mut properties: Map<_, _> = keys(&command)
        .map(|(key, flag)| (key.to_owned(), of_flag(key, flag)))
        .collect();
    let weight = json!({"type": "number", "minimum": 0, "maximum": 1_000_000});
    let tables = |description: &str, keys: Value, required: &[&str]| {
        let table = json!({"type": "object", "properties": keys, "required": required, "additionalProperties": false});
        json!({"description": description, "type": "object", "additionalProperties": table})
    };
    let of_group = json!({"weight": weight, "force": {"type": "boolean"}});
    let of_worker = json!({"group": {"type": "string"}, "weight": weight, "drain": {"enum": [true, false, "move"]}});
    properties.insert(
        "groups".into(),
        tables(
            "A table for each group, by its name.",
            of_group,
            &["weight"],
        ),
    );
    properties.insert(
        "workers".into(),
        tables("A table for each worker, by its HOST:PORT.", of_worker, &[]),
    );
    json!({
        "$schema": "http://json-schema.org/draft-07/schema#",
        "title": "pdproxy's configuration",
        "type": "object",
        "properties": properties,
        "additionalProperties": false,
    })
}
