//! Measures the scanner and the policies with Criterion. The module is public only so that the
//! benchmark binary can call it.

use std::{collections::VecDeque, time::Duration};

use bytes::Bytes;
use criterion::{Criterion, Throughput};
use serde_json::{Value, json};

use crate::{
    body::{Api, JsonBody},
    config::Config,
    fleet::{Cost, Fleet},
    routing::{PlacementRequest, Router},
};

const LINE: &str =
    "She said \"the cache is warm\", and wrote C:\\models\\kv to the log.\n\tThen it ran again. ";

pub fn run() {
    let mut criterion = Criterion::default()
        .warm_up_time(Duration::from_millis(500))
        .measurement_time(Duration::from_secs(2))
        .configure_from_args();
    scanner(&mut criterion);
    policies(&mut criterion);
    criterion.final_summary();
}

fn text(bytes: usize) -> String {
    LINE.chars().cycle().take(bytes).collect()
}

fn completion(prompt: Value) -> Bytes {
    json!({"model": "m", "prompt": prompt, "max_tokens": 16, "stream": true})
        .to_string()
        .into()
}

fn scanner(criterion: &mut Criterion) {
    let mut rng = fastrand::Rng::with_seed(1);
    let mut group = criterion.benchmark_group("scan");
    for (name, body) in [
        ("4 KiB of text", completion(text(4 << 10).into())),
        ("512 KiB of text", completion(text(512 << 10).into())),
        (
            "128k token ids",
            completion((0..128 << 10).map(|_| rng.u32(..128_000)).collect()),
        ),
    ] {
        group.throughput(Throughput::Bytes(body.len() as u64));
        group.bench_function(name, |bencher| {
            bencher.iter(|| JsonBody::scan(body.clone()))
        });
    }
}

/// Each decision hashes a 4 KiB prompt and reserves a slot, with 2,048 legs open on 1,024 slots.
/// Half of each prompt is one of eight system prompts.
fn policies(criterion: &mut Criterion) {
    let prompt = |index: usize| format!("{} {}{index} {}", index % 8, text(2 << 10), text(2 << 10));
    let bodies = (0..16_384).map(|index| JsonBody::scan(completion(prompt(index).into())));
    let bodies: Vec<_> = bodies.collect::<Result<_, _>>().expect("they are JSON");
    let mut group = criterion.benchmark_group("place");
    for policy in [
        "cache_aware",
        "least_loaded",
        "power_of_two",
        "consistent_hash",
        "rendezvous_hash",
        "sticky_least_loaded",
        "round_robin",
        "random",
    ] {
        let flags = format!("--policy {policy}");
        let (fleet, router) = (
            Fleet::example(&flags, 128, 8),
            Router::new(&Config::for_plain_workers(&flags).routing),
        );
        let (mut requests, mut open) = (bodies.iter().zip(0..).cycle(), VecDeque::new());
        group.bench_function(policy, |bencher| {
            bencher.iter(|| {
                let (body, session) = requests.next()?;
                let request = PlacementRequest::new(
                    body.model(),
                    Some(crate::util::hash::join(session, 1)),
                    body.prompt(Api::Completions),
                );
                let placement = router.place(
                    &fleet
                        .snapshot()
                        .eligible_for(request.model.as_deref())
                        .standalone,
                    &request,
                    &[],
                )?;
                let uncached = request.prompt.tokens - placement.cached;
                open.push_back(placement.slot.reserve(Cost {
                    uncached,
                    ..Cost::default()
                }));
                (open.len() > 2048).then(|| open.pop_front())
            });
        });
    }
}
