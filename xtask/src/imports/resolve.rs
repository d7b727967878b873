//! Follows paths through imports and re-exports, to find which files each file depends on.

use std::collections::{BTreeMap, BTreeSet};

use super::{
    cycles::{Graph, shortest_path},
    parse::{Modules, Path},
};

/// Stops the search where two modules import each other's names with `*`.
const MAX_IMPORTS_FOLLOWED: usize = 8;

enum Target<'a> {
    Module(&'a [String]),
    /// The file that defines it.
    Item(&'a str),
}

pub fn dependencies(modules: &Modules) -> Graph<'_> {
    let file_of = |scope, path| match resolve(modules, scope, path, false, 0)? {
        Target::Item(file) => Some(file),
        Target::Module(_) => None,
    };
    let mut imports = Graph::new();
    for (scope, module) in modules {
        let files = module.paths.iter().filter_map(|path| file_of(scope, path));
        imports.entry(&module.file).or_default().extend(files);
    }

    // Calling a method needs no import of the file with its `impl` block. Types are not known here,
    // so any call of that name counts, in each file that could get hold of the method's type.
    let mut definitions = BTreeMap::<_, BTreeSet<_>>::new();
    for (scope, module) in modules {
        for (owner, name) in &module.methods {
            if let Some(type_file) = file_of(scope, owner).filter(|&file| file != module.file) {
                let files = (type_file, &*module.file);
                definitions.entry(name).or_default().insert(files);
            }
        }
    }
    let mut graph = imports.clone();
    for module in modules.values() {
        let called = module.calls.iter().filter_map(|name| definitions.get(name));
        for &(type_file, impl_file) in called.flatten() {
            if module.file == type_file
                || shortest_path(&imports, &module.file, type_file).is_some()
            {
                graph.entry(&module.file).or_default().insert(impl_file);
            }
        }
    }
    for (file, dependencies) in &mut graph {
        dependencies.remove(file);
    }
    graph
}

/// Returns `None` for local variables and for what other crates define. A module and a function can
/// share a name, and `prefers_module` says which is meant by the last segment.
fn resolve<'a>(
    modules: &'a Modules,
    mut scope: &'a [String],
    path: &Path,
    prefers_module: bool,
    depth: usize,
) -> Option<Target<'a>> {
    for (index, name) in path.iter().enumerate() {
        let prefers_module = prefers_module || index + 1 < path.len();
        scope = match name.as_str() {
            "crate" => &scope[..1],
            "self" => scope,
            "super" => &scope[..scope.len() - 1],
            _ => match look_up(modules, scope, name, prefers_module, depth) {
                Some(Target::Module(module)) => module,
                // A name that a module neither declares nor imports must come from a macro in it.
                None if index > 0 && !modules[scope].imports.contains_key(name) => {
                    return Some(Target::Item(&modules[scope].file));
                }
                item => return item,
            },
        };
    }
    Some(Target::Module(scope))
}

fn look_up<'a>(
    modules: &'a Modules,
    scope: &'a [String],
    name: &str,
    prefers_module: bool,
    depth: usize,
) -> Option<Target<'a>> {
    if depth > MAX_IMPORTS_FOLLOWED {
        return None;
    }
    let module = &modules[scope];
    let child = modules
        .get_key_value(&[scope, &[name.to_owned()]].concat())
        .map(|(path, _)| Target::Module(path));
    if prefers_module && child.is_some() {
        return child;
    }
    if module.items.contains(name) {
        return Some(Target::Item(&module.file));
    }
    if let Some(path) = module.imports.get(name) {
        return resolve(modules, scope, path, prefers_module, depth + 1);
    }
    child.or_else(|| {
        module.globs.iter().find_map(
            |glob| match resolve(modules, scope, glob, true, depth + 1)? {
                Target::Module(source) => look_up(modules, source, name, prefers_module, depth + 1),
                Target::Item(_) => None,
            },
        )
    })
}
