//! Chooses the traffic and the size of the fleet from the command line.

use std::{path::Path, time::Duration};

use anyhow::Result;
use fastrand::Rng;

use super::{Traffic, mooncake, seeded, weka};
use crate::bench::workloads::positive;

#[derive(clap::Args)]
#[group(id = "traffic")]
#[command(next_help_heading = "Scheduling")]
pub struct Options {
    /// How many agents play sessions; each number is a run of its own
    #[arg(long, value_name = "N", value_delimiter = ',', default_value = "100")]
    clients: Vec<usize>,
    /// How long agents play, in their own time; the first third is left out
    #[arg(long, value_name = "N", default_value = "30", value_parser = positive)]
    minutes: f64,
    /// A longer pause between an agent's turns is cut to this
    #[arg(long, value_name = "SECS", default_value = "60", value_parser = positive)]
    longest_pause: f64,
    /// Decides the order of the sessions
    #[arg(long, default_value_t = 1)]
    seed: u64,
    #[arg(long, value_name = "N", default_value = "8", value_parser = clap::value_parser!(u16).range(1..))]
    pub prefill_workers: u16,
}

impl Options {
    /// Each run's name and traffic. A folder has WEKA's sessions and a file Mooncake's requests. With neither,
    /// the sessions are seeded. At a `load` of 1, workers of this speed would just keep up with a file with no cache.
    pub fn runs(
        &self,
        trace: Option<&Path>,
        load: f64,
        token_time: Duration,
    ) -> Result<Vec<(String, Traffic)>> {
        let mut rng = Rng::with_seed(self.seed);
        let mut sessions = match trace {
            None => seeded::agents(400, &mut rng),
            Some(folder) if folder.is_dir() => {
                weka::read(folder, Duration::from_secs_f64(self.longest_pause))?
            }
            Some(file) => {
                return Ok(vec![(
                    format!("Load {load}"),
                    self.requests(file, load, token_time)?,
                )]);
            }
        };
        rng.shuffle(&mut sessions);
        let length = Duration::from_secs_f64(60.0 * self.minutes);
        let traffic = Traffic {
            sessions: sessions.into(),
            clients: None,
            length,
            warm_up: length / 3,
        };
        let run = |&count| {
            (
                format!("{count} agents"),
                Traffic {
                    clients: Some(count),
                    ..traffic.clone()
                },
            )
        };
        Ok(self.clients.iter().map(run).collect())
    }

    fn requests(&self, file: &Path, load: f64, token_time: Duration) -> Result<Traffic> {
        let lines = mooncake::read(file, None)?;
        let tokens: u64 = lines.iter().map(|(_, line)| line.input_length).sum();
        let length = token_time.mul_f64(tokens as f64 / (load * f64::from(self.prefill_workers)));
        let session = |(share, line): &(f64, mooncake::Line)| {
            vec![line.turn(length.mul_f64(*share), tokens / lines.len() as u64)]
        };
        Ok(Traffic {
            sessions: lines.iter().map(session).collect(),
            clients: None,
            length,
            warm_up: length / 4,
        })
    }
}
