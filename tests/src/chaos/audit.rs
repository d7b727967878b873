//! Compares what tenants were charged with what the engines did, and with the tenants' limits.

use std::collections::HashMap;

use serde_json::Value;

use crate::{
    harness::{Proxy, eventually},
    sim::Sim,
};

/// Each tenant's key is its name.
pub(super) const TENANTS: [&str; 4] = ["top", "low", "few", "metered"];
const FEW_AT_ONCE: usize = 2;
const TOKENS_PER_MINUTE: u64 = 3000;

pub(super) fn tenants_file() -> String {
    let limits = [
        "priority = 1".to_owned(),
        "weight = 3".to_owned(),
        format!("max_concurrent_requests = {FEW_AT_ONCE}"),
        format!("max_concurrent_requests = 1\nmax_tokens_per_minute = {TOKENS_PER_MINUTE}"),
    ];
    let table = |(name, limits)| format!("[tenants.{name}]\nkeys = ['{name}']\n{limits}\n");
    TENANTS.into_iter().zip(limits).map(table).collect()
}

/// A request whose client got all of its answer.
pub(super) struct Finished {
    pub label: String,
    pub prompts: usize,
    pub output: u64,
}

/// One line of the access log. Times are in seconds of the day.
struct Line {
    label: String,
    tenant: String,
    tokens: u64,
    output: u64,
    /// From its first attempt to its end, if it had an attempt.
    running: Option<(f64, f64)>,
}

fn lines_of(proxy: &Proxy) -> Vec<Line> {
    let line = |text: &str| {
        let entry: Value = serde_json::from_str(text).ok()?;
        let count = |name: &str| entry[name].as_u64().unwrap_or(0);
        let clock = entry["timestamp"]
            .as_str()?
            .split_once('T')?
            .1
            .trim_end_matches('Z');
        let end = clock.split(':').try_fold(0.0, |sum, part| {
            Some(sum * 60.0 + part.parse::<f64>().ok()?)
        })?;
        let ran = entry["total_ms"].as_f64()? - entry["queue_ms"].as_f64()?;
        Some(Line {
            label: entry["client_id"].as_str()?.to_owned(),
            tenant: entry["tenant"].as_str()?.to_owned(),
            tokens: count("prompt_tokens") + count("output_tokens"),
            output: count("output_tokens"),
            running: (count("prompt_tokens") > 0).then_some((end - ran / 1e3, end)),
        })
    };
    proxy.process.log().lines().filter_map(line).collect()
}

/// Returns how many requests had no retry, and so could be compared exactly.
pub(super) async fn check(
    running: &[&Proxy],
    replaced: &[Proxy],
    decode: &[Sim],
    finished: &[Finished],
) -> u64 {
    // The first has taken over from those that were replaced.
    for (proxy, earlier) in running.iter().zip([replaced, &[]]) {
        eventually("the log and the series have the same tokens", async || {
            let lines: Vec<_> = earlier.iter().chain([*proxy]).flat_map(lines_of).collect();
            let metrics = proxy.metrics().await;
            TENANTS.into_iter().all(|tenant| {
                let logged: u64 = lines
                    .iter()
                    .filter(|line| line.tenant == tenant)
                    .map(|line| line.tokens)
                    .sum();
                let series = ["", "estimated_"].into_iter().flat_map(|how| {
                    ["prompt", "output"].map(|kind| {
                        format!("pdproxy_tenant_{how}tokens_total tenant={tenant} kind={kind}")
                    })
                });
                logged as f64
                    == series
                        .filter_map(|selector| metrics.find(&selector))
                        .sum::<f64>()
            })
        })
        .await;
    }
    let processes: Vec<_> = running
        .iter()
        .copied()
        .chain(replaced)
        .map(lines_of)
        .collect();
    processes.iter().for_each(|lines| check_limits(lines));
    let by_label: HashMap<_, _> = processes
        .iter()
        .flatten()
        .map(|line| (&line.label, line))
        .collect();
    let mut exact = 0;
    for Finished {
        label,
        prompts,
        output,
    } in finished
    {
        let of_label = |sim: &Sim| {
            sim.observed()
                .work
                .lock()
                .unwrap()
                .get(label)
                .cloned()
                .unwrap_or_default()
        };
        let (line, legs): (_, Vec<_>) =
            (by_label[label], decode.iter().flat_map(of_label).collect());
        let done: u64 = legs.iter().sum();
        assert_eq!(line.output, *output, "{label}");
        // A tenant does not pay for a leg that failed.
        assert!(
            line.tokens <= done,
            "{label} was charged {} for {legs:?}",
            line.tokens
        );
        if legs.len() == *prompts {
            assert_eq!(line.tokens, done, "{label}");
            exact += 1;
        }
    }
    exact
}

fn check_limits(lines: &[Line]) {
    let of = |tenant| lines.iter().filter(move |line| line.tenant == tenant);
    let few: Vec<_> = of("few").filter_map(|line| line.running).collect();
    for &(start, _) in &few {
        let at_once = few
            .iter()
            .filter(|&&(from, to)| (from..to).contains(&start))
            .count();
        assert!(at_once <= FEW_AT_ONCE + 1, "{at_once} requests at once");
    }
    let (mut spent, mut first) = (0, None);
    for (line, (start, end)) in of("metered").filter_map(|line| Some((line, line.running?))) {
        let minutes = (end - *first.get_or_insert(start)).rem_euclid(86_400.0) / 60.0;
        assert!(
            spent as f64 <= TOKENS_PER_MINUTE as f64 * (1.0 + minutes),
            "{spent} tokens in {minutes} minutes"
        );
        spent += line.tokens;
    }
}
