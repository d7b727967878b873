//! The benchmarks need private items, so they are in the crate.

fn main() {
    pdproxy::benchmarks::run();
}
