//! Benchmarks. Figures from different runs or machines do not compare; ratios within one run do.

pub mod bare;
pub mod cost;
pub mod hints;
pub mod isolation;
pub mod kernel;
pub mod large_fleet;
mod rig;
pub mod routing;
pub mod saturation;
pub mod scaling;
pub mod scheduling;
pub mod tenants;
pub mod upgrade;

use self::rig::{canned_workers, contenders, paced, trace};
pub use self::rig::{load, subject, table, workloads};

/// The least sample that this share of them do not exceed.
pub(crate) fn percentile(samples: &[f64], share: f64) -> f64 {
    let mut sorted = samples.to_vec();
    sorted.sort_by(f64::total_cmp);
    sorted[((sorted.len() as f64 * share).ceil() as usize).max(1) - 1]
}
