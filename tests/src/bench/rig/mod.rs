//! What the benchmarks share: subjects, workers, load and tables.

pub mod canned_workers;
pub mod contenders;
pub mod load;
pub mod paced;
pub mod subject;
pub mod table;
pub mod trace;
pub mod workloads;
