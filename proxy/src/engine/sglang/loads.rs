//! Reads a worker's `/v1/loads`. Unlike `/metrics`, it is there without a flag.

use std::{sync::Arc, time::Duration};

use serde::Deserialize;

use crate::{
    engine::{Prober, Reading},
    fleet::{Launch, LoadReport, ProcessReading, Worker},
};

/// Far above any real engine's, and low enough that no sum of loads overflows.
const MAX_REQUESTS: u32 = 1_000_000;

#[derive(Default, Deserialize)]
struct Loads {
    process_start_time: Option<f64>,
    loads: Vec<RankLoad>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct RankLoad {
    dp_rank: Option<usize>,
    num_running_reqs: u32,
    /// Includes those that wait for their partner.
    num_waiting_reqs: u32,
    token_usage: f64,
    max_total_num_tokens: Option<u32>,
    max_running_requests: Option<u32>,
}

pub(super) async fn read(prober: &Prober, worker: &Arc<Worker>) -> Option<Reading> {
    let answer = prober
        .upstream
        .get_final(worker, "/v1/loads?include=core", &prober.checks())
        .await?;
    let info = &worker.state().info;
    Some(Reading {
        cache: info.cache.clone(),
        ..parse(&answer, worker.loads.len(), info.launch.as_deref())
    })
}

fn parse(answer: &[u8], rank_count: usize, launch: Option<&Launch>) -> Reading {
    let Loads {
        process_start_time,
        mut loads,
    } = serde_json::from_slice(answer).unwrap_or_default();
    loads.sort_by_key(|load| load.dp_rank);
    // Reports go by their place, so none is used after a rank that is missing.
    let in_place = (0..rank_count)
        .zip(loads)
        .take_while(|(rank, load)| load.dp_rank.unwrap_or(0) == *rank);
    let report = |(_, load): (_, RankLoad)| LoadReport {
        requests: load
            .num_running_reqs
            .saturating_add(load.num_waiting_reqs)
            .min(MAX_REQUESTS),
        kv_usage: load.token_usage.clamp(0.0, 1.0),
        kv_tokens: load.max_total_num_tokens.filter(|&tokens| tokens > 0),
        lacks_prefix_cache: launch.is_some_and(|launch| launch.lacks_prefix_cache),
        max_sequences: load.max_running_requests.filter(|&limit| limit > 0),
    };
    let started_at = process_start_time
        .filter(|_| launch.is_some_and(|launch| !launch.has_several_api_servers))
        .and_then(|seconds| {
            Duration::try_from_secs_f64(seconds)
                .ok()?
                .as_millis()
                .try_into()
                .ok()
        });
    Reading {
        ranks: in_place.map(report).collect(),
        process: ProcessReading {
            started_at,
            prompt_tokens: 0,
        },
        bytes_read: answer.len(),
        ..Reading::default()
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn reports_go_by_rank_and_end_at_one_that_is_missing() {
        let load = |rank: u32| json!({"dp_rank": rank, "num_running_reqs": rank, "num_waiting_reqs": 10, "token_usage": 7.0});
        let answer = json!({"loads": [load(3), load(1), load(0)]}).to_string();
        let reports = parse(answer.as_bytes(), 4, None).ranks;
        let seen: Vec<_> = reports
            .iter()
            .map(|report| (report.requests, report.kv_usage))
            .collect();
        assert_eq!(seen, [(10, 1.0), (11, 1.0)]);
        assert!(parse(b"<html>", 4, None).ranks.is_empty());
    }
}
