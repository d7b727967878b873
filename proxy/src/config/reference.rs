//! This test generates `docs/reference/flags.md` from the flags' definitions, and fails if the committed page
//! differs. `cargo xtask docs` runs it with `UPDATE_DOCS` set, which rewrites the page.

use std::{env, fs};

use clap::{Arg, Command, CommandFactory};

use super::{
    Config,
    compat::{self, Handling},
    environment::variable_name,
    reload::is_live,
};
use crate::cli::SUBCOMMANDS;

const PAGE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../docs/reference/flags.md");

const INTRODUCTION: &str = "\
# Flags

This page lists every flag of the proxy and of its subcommands. The [glossary](glossary.md) defines
the terms. `cargo xtask docs` generates the page from the source, so do not edit it by hand.

Each of the proxy's flags can also be set by the [variable](migrating.md#variables) shown beside it.
These two commands do the same:

```sh
pdproxy --port 8080 --worker-urls http://10.0.0.1:8000 http://10.0.0.2:8000
PDPROXY_PORT=8080 PDPROXY_WORKER_URLS='http://10.0.0.1:8000 http://10.0.0.2:8000' pdproxy
```

It can also be a key in a [configuration file](configuration.md), where a change to one marked *live* applies at once.

A flag that takes no value is a switch, and is off by default. `...` marks a flag that takes a list.
A time may have units, as in `90s` or `2m`, and so may a size, as in `512Mi` or `2GB`. A worker's URL may
be a bare `HOST:PORT`. Names such as `NIXL` or `round-robin` may be in either case, with dashes or underscores.
`--help` works with every command, and `pdproxy --version` prints the release.
";

const COMPAT_INTRODUCTION: &str = "
## The other flags of vllm-router and SGLang's router

These flags are hidden from `--help`. The proxy recognizes them so that it can tell someone who is
[migrating](migrating.md) what became of each.
";

const DOCTOR: &str = "
## pdproxy doctor

Check what this node supports, and say how to fix what is missing. It takes the same flags and
variables as the proxy.
";

/// Returns the flag as it is typed, such as `--port PORT`.
fn usage(argument: &Arg) -> String {
    let flag = argument.get_long().map(|long| format!("--{long}"));
    let value = argument
        .get_value_names()
        .filter(|_| argument.get_action().takes_values())
        .map(|names| names[0].to_string());
    let is_list = argument
        .get_num_args()
        .is_some_and(|count| count.max_values() > 1);
    let list_mark = is_list.then(|| "...".to_owned());
    let words: Vec<_> = [flag, value, list_mark].into_iter().flatten().collect();
    words.join(" ")
}

fn code_list(items: impl IntoIterator<Item = String>) -> String {
    let items: Vec<_> = items.into_iter().map(|item| format!("`{item}`")).collect();
    items.join(", ")
}

/// Returns the help text, followed by the possible values and the default.
fn description(argument: &Arg) -> String {
    let help = argument.get_help().map(ToString::to_string);
    let help = help.unwrap_or_default();
    // A default that clap does not know, because it is computed, is written in the help text.
    let (help, default) = match help.split_once(" [default: ") {
        Some((help, default)) => (help, default.trim_end_matches(']').to_owned()),
        None => {
            let values = argument.get_default_values().iter();
            let values = values.map(|value| value.to_string_lossy().into_owned());
            (&*help, code_list(values))
        }
    };
    let is_switch = !argument.get_action().takes_values();
    let choices = argument.get_possible_values().into_iter();
    let choices = choices.filter(|choice| !is_switch && !choice.is_hide_set());
    let choices = code_list(choices.map(|choice| choice.get_name().to_owned()));
    let sentences = [
        (!help.is_empty()).then(|| format!("{help}.")),
        (!choices.is_empty()).then(|| format!("Values: {choices}.")),
        (!default.is_empty()).then(|| format!("Default: {default}.")),
        argument.is_required_set().then(|| "Required.".to_owned()),
    ];
    let sentences: Vec<_> = sentences.into_iter().flatten().collect();
    sentences.join(" ")
}

fn entry(argument: &Arg, variable: Option<String>) -> String {
    let from_clap = argument.get_env().map(|name| name.display().to_string());
    let variables = match code_list(variable.into_iter().chain(from_clap)) {
        none if none.is_empty() => none,
        names => format!(" ({names})"),
    };
    let (usage, description) = (usage(argument), description(argument));
    format!("- **`{usage}`**{variables}\\\n  {description}\n")
}

fn proxy_sections() -> String {
    let (mut text, mut heading) = (String::new(), None);
    let command = Config::command();
    for argument in command.get_arguments() {
        if heading != argument.get_help_heading() {
            heading = argument.get_help_heading();
            text += &format!("\n## {}\n\n", heading.unwrap());
        }
        let entry = entry(argument, argument.get_long().map(variable_name));
        let mark = if argument.get_long().is_some_and(is_live) {
            ", *live*"
        } else {
            ""
        };
        text += &entry.replacen("\\\n", &format!("{mark}\\\n"), 1);
    }
    text
}

fn compat_section() -> String {
    let mut text = COMPAT_INTRODUCTION.to_owned();
    for (handling, names) in compat::FLAGS {
        text += &match handling {
            Handling::Warn(reason) => format!("\nIgnored with a warning, because {reason}:\n\n"),
            Handling::Refuse(advice) => format!("\nRefused at start-up. Instead, {advice}:\n\n"),
        };
        for name in *names {
            text += &format!("- **`--{name}`** (`{}`)\n", variable_name(name));
        }
    }
    text
}

fn subcommand_section(command: &Command) -> String {
    let (name, about) = (command.get_name(), command.get_about().unwrap().to_string());
    if name == "pdproxy doctor" {
        return DOCTOR.to_owned();
    }
    let mut text = format!("\n## {name}\n\n{}.\n\n", about.trim_end_matches('.'));
    text.extend(command.get_arguments().map(|flag| entry(flag, None)));
    text
}

fn render() -> String {
    let mut page = INTRODUCTION.to_owned() + &proxy_sections() + &compat_section();
    for subcommand in SUBCOMMANDS {
        page += &subcommand_section(&(subcommand.definition)());
    }
    page
}

#[test]
fn the_committed_page_is_current() {
    let page = render();
    if env::var_os("UPDATE_DOCS").is_some() {
        fs::write(PAGE, &page).unwrap();
    }
    assert!(
        fs::read_to_string(PAGE).unwrap() == page,
        "docs/reference/flags.md is stale: run `cargo xtask docs`"
    );
}

#[test]
fn the_page_has_every_subcommand_that_the_help_lists() {
    let help = Config::command().get_after_help().unwrap().to_string();
    let listed: Vec<_> = help
        .lines()
        .filter_map(|line| line.strip_prefix("  pdproxy ")?.split(' ').next())
        .collect();
    let page = render();
    let documented: Vec<_> = page
        .lines()
        .filter_map(|line| line.strip_prefix("## pdproxy "))
        .collect();
    assert_eq!(documented, listed);
}
