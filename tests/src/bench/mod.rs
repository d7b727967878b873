//! Benchmarks. Figures from different runs or machines do not compare; ratios within one run do.

pub mod bare;
mod canned_workers;
mod contenders;
pub mod cost;
pub mod hints;
pub mod isolation;
pub mod kernel;
pub mod large_fleet;
pub mod load;
mod paced;
pub mod routing;
pub mod saturation;
pub mod scaling;
pub mod subject;
pub mod table;
pub mod tenants;
mod trace;
pub mod upgrade;
mod workloads;

/// The least sample that this share of them do not exceed.
fn percentile(samples: &[f64], share: f64) -> f64 {
    let mut sorted = samples.to_vec();
    sorted.sort_by(f64::total_cmp);
    sorted[((sorted.len() as f64 * share).ceil() as usize).max(1) - 1]
}
