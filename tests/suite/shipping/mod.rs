//! What ships beside the binary: the chart, the scripts and the manual.

mod completions;
mod deploy;
mod launcher;
mod manual;
mod migrating;
mod python;
