//! Reads WEKA's recordings of coding agents: a folder with one session in each file.

use std::{collections::HashSet, fs, path::Path, time::Duration};

use anyhow::{Context, Result, ensure};
use serde::Deserialize;

use super::{Prompt, Turn};

const MAX_TURNS: usize = 40;
/// Every session is given the same system prompt of this length, in place of the start of its own.
pub const SYSTEM_TOKENS: u64 = 12_288;
/// A turn is on time within the time for this many tokens and twice those that are new in it.
pub const SLACK_TOKENS: u64 = 20_000;

#[derive(Deserialize)]
struct Session {
    block_size: u64,
    requests: Vec<Request>,
}

/// A sub-agent's entry has no ids of its own.
#[derive(Deserialize)]
struct Request {
    #[serde(default)]
    out: u64,
    think_time: Option<f64>,
    #[serde(default)]
    hash_ids: Vec<u32>,
}

pub fn read(folder: &Path, longest_pause: Duration) -> Result<Vec<Vec<Turn>>> {
    let files = fs::read_dir(folder)?.map(|entry| Ok(entry?.path()));
    let mut files = files.collect::<Result<Vec<_>>>()?;
    files.retain(|path| {
        path.extension()
            .is_some_and(|extension| extension == "json")
    });
    files.sort();
    let mut sessions = Vec::new();
    for (path, number) in files.iter().zip(1..) {
        let session = serde_json::from_slice::<Session>(&fs::read(path)?);
        let session = session.with_context(|| format!("{} is not a session", path.display()))?;
        ensure!(
            session.block_size > 0,
            "{} has no block size",
            path.display()
        );
        sessions.push(session.turns(number, longest_pause));
    }
    sessions.retain(|turns| !turns.is_empty());
    ensure!(!sessions.is_empty(), "{} has no sessions", folder.display());
    Ok(sessions)
}

impl Session {
    fn turns(self, number: u64, longest_pause: Duration) -> Vec<Turn> {
        let (mut seen, block_tokens) = (HashSet::new(), self.block_size);
        let shared_blocks = (SYSTEM_TOKENS / block_tokens) as usize;
        let requests = self
            .requests
            .into_iter()
            .filter(|request| !request.hash_ids.is_empty());
        let turns = requests.take(MAX_TURNS).map(|request| {
            let prompt = Prompt {
                tokens: request.hash_ids.len() as u64 * block_tokens,
                block_tokens,
                ids: request.hash_ids.into(),
                shared_blocks,
                session: number,
            };
            let new_blocks = prompt
                .hashes()
                .skip(shared_blocks)
                .filter(|&hash| seen.insert(hash))
                .count();
            let pause = Duration::try_from_secs_f64(request.think_time.unwrap_or(0.0));
            Turn {
                pause: pause.unwrap_or_default().min(longest_pause),
                prompt,
                output: request.out.max(1),
                allowed_tokens: SLACK_TOKENS + 2 * new_blocks as u64 * block_tokens,
                tenant: None,
            }
        });
        turns.collect()
    }
}
