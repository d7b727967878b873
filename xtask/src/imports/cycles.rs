//! Finds the cycles in a graph of files.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

/// The files that each file depends on.
pub type Graph<'a> = BTreeMap<&'a str, BTreeSet<&'a str>>;

/// Lists the shortest cycle through each file that is in one, as `a.rs -> b.rs -> a.rs`.
pub fn find(graph: &Graph<'_>) -> BTreeSet<String> {
    let cycles = graph.keys().filter_map(|file| {
        let mut cycle = shortest_path(graph, file, file)?;
        // Starting at the first name makes one cycle look the same from each of its files.
        let first = (0..cycle.len()).min_by_key(|&index| cycle[index])?;
        cycle.rotate_left(first);
        cycle.push(cycle[0]);
        Some(cycle.join(" -> "))
    });
    cycles.collect()
}

/// Returns the files on the way, including `from` but not `to`. The way has at least one step.
pub fn shortest_path<'a>(graph: &Graph<'a>, from: &'a str, to: &str) -> Option<Vec<&'a str>> {
    let (mut paths, mut seen) = (VecDeque::from([vec![from]]), BTreeSet::new());
    while let Some(path) = paths.pop_front() {
        for &next in &graph[path.last()?] {
            if next == to {
                return Some(path);
            }
            if seen.insert(next) {
                paths.push_back([&path[..], &[next]].concat());
            }
        }
    }
    None
}
