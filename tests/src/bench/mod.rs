//! Benchmarks. Figures from different runs or machines do not compare; ratios within one run do.

pub mod cpu;
pub mod kernel;
pub mod load;
pub mod routing;
pub mod scaling;
pub mod subject;
pub mod upgrade;
mod workloads;

/// The least sample that this share of them do not exceed.
fn percentile(samples: &[f64], share: f64) -> f64 {
    let mut sorted = samples.to_vec();
    sorted.sort_by(f64::total_cmp);
    sorted[((sorted.len() as f64 * share).ceil() as usize).max(1) - 1]
}

/// The median, lowest and highest of some measurements.
fn spread(mut samples: Vec<f64>) -> (f64, f64, f64) {
    samples.sort_by(f64::total_cmp);
    (
        samples[samples.len() / 2],
        samples[0],
        samples[samples.len() - 1],
    )
}
