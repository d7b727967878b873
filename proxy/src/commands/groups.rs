//! `pdproxy groups` lists the groups of workers, and sets their weights.

use std::{
    collections::BTreeMap,
    io::{self, Write},
    process::ExitCode,
};

use anyhow::{Result, ensure};
use clap::Parser;
use serde_json::json;

use super::admin;

const COLUMNS: [&str; 4] = ["weight", "prefill", "decode", "regular"];

/// List the groups with their weights and their serving workers, after setting any weights that are given.
#[derive(Parser)]
#[command(name = "pdproxy groups")]
pub(crate) struct Options {
    /// The new weights, at every daemon; a group that is left out gets no requests
    #[arg(value_name = "GROUP=WEIGHT", value_parser = weight)]
    weights: Vec<(String, f64)>,
    /// Remove all weights, so that the policy chooses among all groups
    #[arg(long, conflicts_with = "weights")]
    clear: bool,
    /// Give a group a weight although no worker is in it yet
    #[arg(long, requires = "weights")]
    force: bool,
    #[command(flatten)]
    admin: admin::Flags,
}

fn weight(text: &str) -> Result<(String, f64), &'static str> {
    let parse = |(name, weight): (&str, &str)| Some((name.to_owned(), weight.parse().ok()?));
    let weight = text.rsplit_once('=').and_then(parse);
    weight
        .filter(|(_, weight): &(_, f64)| weight.is_finite())
        .ok_or("expected a group and a number, as in /models/v2=5")
}

pub(crate) fn run(options: &Options) -> Result<ExitCode> {
    let client = options.admin.client()?;
    if options.clear || !options.weights.is_empty() {
        let weights: BTreeMap<_, _> = options.weights.iter().cloned().collect();
        ensure!(
            weights.len() == options.weights.len(),
            "a group is named twice"
        );
        let route = format!("/groups?force={}", options.force);
        client.call("PUT", &route, &json!({"weights": weights}).to_string())?;
    }
    let answer = client.call("GET", "/groups", "")?;
    let row = |cells: [String; 4], name: &str| {
        let cells = cells.map(|cell| format!("{cell:9}"));
        writeln!(io::stdout(), "{}{name}", cells.concat())
    };
    row(COLUMNS.map(str::to_uppercase), "GROUP")?;
    for group in answer["groups"].as_array().into_iter().flatten() {
        let cell = |column| {
            group[column]
                .as_f64()
                .map_or("-".to_owned(), |number| number.to_string())
        };
        row(
            COLUMNS.map(cell),
            group["name"].as_str().unwrap_or_default(),
        )?;
    }
    Ok(ExitCode::SUCCESS)
}
