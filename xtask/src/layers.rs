//! Checks the proxy's imports against the table of layers in the page on architecture.

use std::{fs, path::Path};

use syn::{Item, UseTree};

use crate::shell::root;

/// The modules in each row of the table, from the top.
fn layers() -> Vec<Vec<String>> {
    let page = fs::read_to_string(root().join("docs/internals/architecture.md")).unwrap();
    let (_, table) = page.split_once("| Modules | Job |").unwrap();
    let rows = table.lines().skip(2).take_while(|row| row.starts_with('|'));
    let names = |row: &str| {
        let cell = row.split('|').nth(1).unwrap();
        cell.split('`')
            .skip(1)
            .step_by(2)
            .map(str::to_owned)
            .collect()
    };
    rows.map(names).collect()
}

/// The row of the longest name that a path such as `fleet/load/speed` begins with.
fn row_of(layers: &[Vec<String>], path: &str) -> usize {
    let rows = layers.iter().enumerate();
    let names = rows.flat_map(|(row, names)| names.iter().map(move |name| (name, row)));
    let holders = names.filter(|(name, _)| Path::new(path).starts_with(name));
    let found = holders.max_by_key(|(name, _)| name.len());
    found.unwrap_or_else(|| panic!("no layer has {path}")).1
}

fn paths_in(tree: &UseTree, parent: &Path) -> Vec<String> {
    match tree {
        UseTree::Path(path) if path.ident == "crate" => paths_in(&path.tree, Path::new("")),
        UseTree::Path(path) if path.ident == "super" => {
            paths_in(&path.tree, parent.parent().unwrap())
        }
        UseTree::Path(path) => paths_in(&path.tree, &parent.join(path.ident.to_string())),
        UseTree::Group(group) => group
            .items
            .iter()
            .flat_map(|tree| paths_in(tree, parent))
            .collect(),
        UseTree::Name(name) => vec![
            format!("{}/{}", parent.display(), name.ident)
                .trim_start_matches('/')
                .into(),
        ],
        UseTree::Rename(_) | UseTree::Glob(_) => vec![parent.display().to_string()],
    }
}

fn upward_imports(layers: &[Vec<String>], module: &str, source: &str) -> Vec<String> {
    let mut paths = Vec::new();
    for item in syn::parse_file(source).unwrap().items {
        if let Item::Use(import) = item
            && matches!(&import.tree, UseTree::Path(path) if path.ident == "crate" || path.ident == "super")
        {
            paths.extend(paths_in(&import.tree, Path::new(module)));
        }
    }
    paths.retain(|path| row_of(layers, path) < row_of(layers, module));
    paths
}

fn check_folder(layers: &[Vec<String>], folder: &Path) {
    let sources = root().join("proxy/src");
    for entry in fs::read_dir(sources.join(folder)).unwrap() {
        let path = folder.join(entry.unwrap().file_name());
        let name = path.to_str().unwrap();
        if sources.join(&path).is_dir() {
            check_folder(layers, &path);
        } else if let Some(module) = name
            .strip_suffix(".rs")
            .filter(|module| !module.ends_with("tests"))
        {
            let source = fs::read_to_string(sources.join(&path)).unwrap();
            let upward = upward_imports(layers, module.trim_end_matches("/mod"), &source);
            assert!(
                upward.is_empty(),
                "{name} imports {upward:?} from above its layer"
            );
        }
    }
}

#[test]
fn no_module_imports_from_a_layer_above_its_own() {
    let layers = layers();
    let source = "use crate::{body::Api, server::Server}; use super::{export::Exporter, log};";
    let upward = upward_imports(&layers, "observe/span", source);
    assert_eq!(upward, ["server/Server", "observe/export/Exporter"]);
    check_folder(&layers, Path::new(""));
}
