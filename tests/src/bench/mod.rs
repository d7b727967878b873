//! Benchmarks. Figures from different runs or machines do not compare; ratios within one run do.

pub mod cpu;
pub mod kernel;
pub mod load;
pub mod scaling;
pub mod subject;
pub mod upgrade;

/// The median, lowest and highest of some measurements.
fn spread(mut samples: Vec<f64>) -> (f64, f64, f64) {
    samples.sort_by(f64::total_cmp);
    (
        samples[samples.len() / 2],
        samples[0],
        samples[samples.len() - 1],
    )
}
