//! The tables of `--config`, which state groups' weights and workers' groups, weights and drains.

use std::{collections::BTreeMap, sync::Arc};

use clap::Command;
use serde::Deserialize;
use toml::{Spanned, Value};

use super::{
    file::{Mistake, flag_named, unknown_key},
    values::{check_group_name, check_weight},
};
use crate::net::Endpoint;

pub(super) const TABLES: [&str; 2] = ["groups", "workers"];

#[derive(Clone, Default, PartialEq)]
pub(crate) struct Stated {
    pub groups: BTreeMap<String, StatedGroup>,
    /// By the name that the fleet knows each by.
    pub workers: BTreeMap<String, StatedWorker>,
}

#[derive(Clone, Default, PartialEq)]
pub(crate) struct StatedGroup {
    pub weight: f32,
    /// It may have a weight although no worker is in it.
    pub is_forced: bool,
    pub line: usize,
}

#[derive(Clone, Default, PartialEq)]
pub(crate) struct StatedWorker {
    pub group: Option<Arc<str>>,
    pub weight: Option<f32>,
    pub is_drained: bool,
    pub moves_streams: bool,
}

type Table<T> = BTreeMap<Spanned<String>, T>;

#[derive(Default, Deserialize)]
#[serde(default)]
struct Tables {
    groups: Table<Table<Value>>,
    workers: Table<Table<Value>>,
}

fn weight(value: &Value) -> Result<f32, &'static str> {
    let number = f32::deserialize(value.clone()).unwrap_or(f32::NAN);
    check_weight(number).map(|()| number)
}

fn at(key: &Spanned<String>) -> impl Fn(&str) -> Mistake {
    |problem| Mistake(key.span().start, problem.to_owned())
}

impl Stated {
    pub(super) fn parse(
        text: &str,
        command: &Command,
        line_at: impl Fn(usize) -> usize,
    ) -> Result<Self, Mistake> {
        let tables: Tables = toml::from_str(text).map_err(|error| {
            let form = "expected a table such as [groups.\"NAME\"] or [workers.\"HOST:PORT\"], with any flags above it";
            Mistake(Mistake::from(error).0, form.to_owned())
        })?;
        let unknown =
            |key: &Spanned<String>, known: &[&str]| match flag_named(command, key.get_ref()) {
                Some(_) => at(key)(&format!("`{key}` belongs above the first table")),
                None => at(key)(&unknown_key(key.get_ref(), known.iter().copied())),
            };
        let mut stated = Self::default();
        for (name, keys) in &tables.groups {
            check_group_name(name.get_ref()).map_err(at(name))?;
            let mut group = StatedGroup {
                line: line_at(name.span().start),
                ..StatedGroup::default()
            };
            for (key, value) in keys {
                match &**key.get_ref() {
                    "weight" => group.weight = weight(value).map_err(at(key))?,
                    "force" => {
                        group.is_forced = value
                            .as_bool()
                            .ok_or("`force` is true or false")
                            .map_err(at(key))?
                    }
                    _ => return Err(unknown(key, &["weight", "force"])),
                }
            }
            if !keys.contains_key("weight") {
                return Err(at(name)("this group has no `weight`"));
            }
            stated.groups.insert(name.to_string(), group);
        }
        for (address, keys) in &tables.workers {
            let endpoint = Endpoint::from_url_or_address(address.get_ref(), false);
            let endpoint = endpoint
                .map_err(|problem| at(address)(&format!("this worker's address {problem}")))?;
            let mut worker = StatedWorker::default();
            for (key, value) in keys {
                match &**key.get_ref() {
                    "weight" => worker.weight = Some(weight(value).map_err(at(key))?),
                    "group" => {
                        let name = value.as_str().unwrap_or_default();
                        check_group_name(name).map_err(at(key))?;
                        worker.group = Some(name.into());
                    }
                    "drain" => {
                        worker.moves_streams = value.as_str() == Some("move");
                        let is_drained = value.as_bool().or(worker.moves_streams.then_some(true));
                        worker.is_drained = is_drained
                            .ok_or("`drain` is true, false or \"move\"")
                            .map_err(at(key))?;
                    }
                    _ => return Err(unknown(key, &["group", "weight", "drain"])),
                }
            }
            if stated
                .workers
                .insert(endpoint.to_string(), worker)
                .is_some()
            {
                return Err(at(address)("this worker has two tables"));
            }
        }
        Ok(stated)
    }
}
