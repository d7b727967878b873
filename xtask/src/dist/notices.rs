//! Gathers the licences of the crates in the binary, most of which must be passed on with it.

use std::{
    collections::{BTreeMap, BTreeSet},
    fs,
    path::Path,
};

use anyhow::{Context, Result};
use serde_json::Value;

use super::{archive::sorted_files, release::Arch};
use crate::shell::{cargo, output};

const INTRODUCTION: &str = "\
pdproxy's binary holds Rust's standard library (MIT OR Apache-2.0), LLVM's libunwind (Apache-2.0
WITH LLVM-exception) and the crates below. The licence files that come with the crates follow the
list. Their source is on crates.io.

";

pub fn gather() -> Result<String> {
    let linked = linked_crates()?;
    let metadata = output(&mut cargo("metadata --locked --format-version 1"))?;
    let metadata: Value = serde_json::from_str(&metadata)?;
    let mut notices = INTRODUCTION.to_owned();
    // Many crates have the same text, which is given once.
    let mut texts: BTreeMap<String, Vec<String>> = BTreeMap::new();
    for package in metadata["packages"].as_array().context("no packages")? {
        let field = |name| package[name].as_str().unwrap_or_default();
        let name = format!("{} v{}", field("name"), field("version"));
        if !linked.contains(&name) || package["source"].is_null() {
            continue;
        }
        notices += &format!("{name}: {}\n", field("license"));
        let folder = Path::new(field("manifest_path")).with_file_name("");
        for text in licence_texts(&folder)? {
            texts.entry(text).or_default().push(name.clone());
        }
    }
    for (text, crates) in texts {
        let rule = "=".repeat(80);
        notices += &format!("\n{rule}\n{}\n{rule}\n\n{text}\n", crates.join("\n"));
    }
    Ok(notices)
}

/// Returns names such as `bytes v1.0.0`, without what only builds or tests the proxy.
fn linked_crates() -> Result<BTreeSet<String>> {
    let mut tree =
        cargo("tree --locked --package pdproxy --edges normal,no-proc-macro --prefix none");
    for arch in Arch::ALL {
        tree.args(["--target", &arch.target()]);
    }
    let name = |line: &str| line.split(' ').take(2).collect::<Vec<_>>().join(" ");
    Ok(output(&mut tree)?.lines().map(name).collect())
}

fn licence_texts(folder: &Path) -> Result<Vec<String>> {
    let is_notice = |file: &Path| {
        let name = file.file_name().unwrap_or_default().to_string_lossy();
        let starts = ["LICENSE", "LICENCE", "COPYING", "COPYRIGHT", "NOTICE"];
        file.is_file() && (starts.iter()).any(|start| name.to_uppercase().starts_with(start))
    };
    let mut texts = Vec::new();
    for file in sorted_files(folder)?.iter().filter(|file| is_notice(file)) {
        let text = fs::read(file)?;
        texts.push(String::from_utf8_lossy(&text).trim_end().to_owned());
    }
    Ok(texts)
}
