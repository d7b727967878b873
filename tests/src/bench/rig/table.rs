//! Results as a Markdown table, and as a chart.

use std::fmt::{self, Write};

use crate::bench::{
    percentile,
    subject::{Kind, Subject},
};

pub struct Row {
    name: &'static str,
    unit: &'static str,
    /// For each subject, a sample from each round that it did not fail.
    pub samples: Vec<Vec<f64>>,
    /// For each subject, whether it is not measured on this work.
    pub left_out: Vec<bool>,
}

/// Three significant digits, or all of a larger number's.
pub(crate) fn figure(value: f64) -> String {
    let decimals = usize::from(value < 100.0) + usize::from(value < 10.0);
    format!("{value:.decimals$}")
}

impl Row {
    pub(crate) fn new(name: &'static str, unit: &'static str, subjects: usize) -> Self {
        Self {
            name,
            unit,
            samples: vec![Vec::new(); subjects],
            left_out: vec![false; subjects],
        }
    }

    pub(crate) fn print_head(corner: &str, subjects: &[Subject]) {
        let names: String = subjects
            .iter()
            .map(|subject| format!(" {} |", subject.name))
            .collect();
        println!(
            "| {corner} |{names}\n|---|{}",
            "---|".repeat(subjects.len())
        );
    }

    fn medians(&self) -> impl Iterator<Item = Option<f64>> {
        self.samples
            .iter()
            .map(|samples| (!samples.is_empty()).then(|| percentile(samples, 0.5)))
    }
}

impl fmt::Display for Row {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "| {}, {} |", self.name, self.unit)?;
        self.samples
            .iter()
            .zip(&self.left_out)
            .try_for_each(|(samples, &is_left_out)| {
                if samples.is_empty() {
                    return f.write_str(if is_left_out { " |" } else { " fails |" });
                }
                let [median, low, high] =
                    [0.5, 0.0, 1.0].map(|share| figure(percentile(samples, share)));
                write!(f, " {median} ({low}–{high}) |")
            })
    }
}

/// An SVG with a panel of bars for each row, each on its own scale.
pub fn chart(rows: &[Row], subjects: &[Subject]) -> Result<String, fmt::Error> {
    const PANEL_WIDTH: usize = 440;
    const LONGEST_BAR: f64 = 250.0;
    const LINE: usize = 20;
    let rows: Vec<_> = rows
        .iter()
        .filter(|row| !row.left_out.contains(&true))
        .collect();
    let panel_height = LINE * (subjects.len() + 2);
    let (width, height) = (
        2 * PANEL_WIDTH,
        panel_height * rows.len().div_ceil(2) + 2 * LINE,
    );
    let mut svg = format!(
        r#"<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {width} {height}" font-family="sans-serif" font-size="12">"#
    );
    writeln!(
        svg,
        "\n<rect width=\"100%\" height=\"100%\" fill=\"white\"/>"
    )?;
    for (index, row) in rows.iter().enumerate() {
        let (left, top) = (
            16 + index % 2 * PANEL_WIDTH,
            LINE + 6 + index / 2 * panel_height,
        );
        writeln!(
            svg,
            r#"<text x="{left}" y="{top}" font-weight="bold">{}</text>"#,
            row.name
        )?;
        let largest = row.medians().flatten().fold(f64::MIN_POSITIVE, f64::max);
        for ((subject, median), line) in subjects.iter().zip(row.medians()).zip(1..) {
            let (x, y, length) = (
                left + 80,
                top + line * LINE,
                median.unwrap_or(0.0) / largest * LONGEST_BAR,
            );
            let colour = if subject.kind == Kind::Pdproxy {
                "#2563c9"
            } else {
                "#b3bac4"
            };
            let label = median.map_or("fails".to_owned(), |value| {
                format!("{} {}", figure(value), row.unit)
            });
            write!(svg, r#"<text x="{left}" y="{y}">{}</text>"#, subject.name)?;
            write!(
                svg,
                r#"<rect x="{x}" y="{}" width="{length:.1}" height="14" fill="{colour}"/>"#,
                y - 11
            )?;
            writeln!(
                svg,
                r#"<text x="{:.0}" y="{y}">{label}</text>"#,
                x as f64 + length + 6.0
            )?;
        }
    }
    writeln!(
        svg,
        r#"<text x="16" y="{}" fill="dimgray">Medians, with simulated workers. Shorter is better. The relay and HAProxy make one leg, and the others two.</text>"#,
        height - 12
    )?;
    Ok(svg + "</svg>\n")
}
