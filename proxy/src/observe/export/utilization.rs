//! Measures how busy each role is for each model, so that an autoscaler can tell which one is short.
//!
//! Prefill is as busy as its slots have requests, or as its caches are needed. Decode is as busy as its KV
//! cache or its sequences are taken.
//! With concurrent legs, decode takes blocks for a request that still waits for prefill, and reports it
//! as waiting too. That share of decode's load is prefill's doing, and is left out.

use std::{collections::BTreeMap, sync::Arc};

use metrics::gauge;
use tokio::time::Instant;

use crate::{
    fleet::{Slot, Snapshot, WorkerView},
    observe::series,
    request::Shared,
    role::Role,
    routing::estimates::Estimate,
    scheduler::{Survey, WaitReason, working_set_of},
};

/// At two samples a second, the averages cover about ten seconds.
const SAMPLES_AVERAGED: f64 = 20.0;

/// The key is the model and the role's name.
#[derive(Default)]
pub(crate) struct Utilization(BTreeMap<(String, &'static str), RoleLoad>);

#[derive(Clone, Default)]
pub(crate) struct RoleLoad {
    pub workers: u32,
    pub requests: f64,
    /// `None` if no decode worker reports the size of its cache.
    pub ratio: Option<f64>,
    /// The requests that the scheduler holds for this role.
    pub waiting: Vec<(WaitReason, u32)>,
    /// For prefill, its working set and the size of its caches, in tokens.
    pub working_set: Option<[f64; 2]>,
}

/// Sums over the serving slots of one role and model.
#[derive(Clone, Copy, Default)]
struct Sums {
    workers: u32,
    slots: f64,
    busy_slots: f64,
    legs: f64,
    /// The rest is in tokens, for slots that report their cache's size.
    capacity: f64,
    /// What the daemons' legs need, whether or not they have it yet.
    reserved: f64,
    reported: f64,
    working_set: f64,
    /// The slots whose limit on sequences is known, and the sum of those limits.
    limited_slots: f64,
    max_sequences: f64,
    family: u64,
}

impl Sums {
    fn add(&mut self, view: &Arc<WorkerView>, estimate: &Estimate) {
        let (worker, reports) = (&view.worker, view.worker.reports());
        (self.workers, self.family) = (self.workers + 1, view.family);
        let loads = worker.loads.iter().take(view.rank_count().into());
        for (rank, load) in loads.enumerate() {
            self.slots += 1.0;
            self.busy_slots += f64::from(load.requests().min(1));
            self.legs += f64::from(load.known_legs());
            self.limited_slots += f64::from(load.max_sequences().is_some());
            self.max_sequences += f64::from(load.max_sequences().unwrap_or(0));
            self.working_set +=
                working_set_of(&Slot::new(view, rank as u16), estimate, Instant::now()) as f64;
            if let Some(report) = reports.get(rank)
                && let Some(capacity) = report.kv_tokens.map(f64::from)
            {
                self.capacity += capacity;
                self.reserved += load.known_context() as f64;
                self.reported += report.kv_usage * capacity;
            }
        }
    }

    /// `scale` turns the proxy's estimates of tokens into the engines' counts.
    fn as_prefill(self, survey: Survey, scale: f64) -> RoleLoad {
        let working_set = (self.working_set + survey.cold_tokens as f64) * scale;
        let caches = (self.capacity > 0.0).then_some([working_set, self.capacity]);
        RoleLoad {
            workers: self.workers,
            requests: self.legs,
            ratio: Some(
                (self.busy_slots / self.slots)
                    .max(caches.map_or(0.0, |[needed, size]| needed / size)),
            ),
            waiting: survey.for_reasons(&[WaitReason::Prefill, WaitReason::Cache]),
            working_set: caches,
        }
    }

    /// `prefill_legs` of its legs still wait for their prompts.
    fn as_decode(self, prefill_legs: f64, survey: Survey) -> RoleLoad {
        let waiting = prefill_legs.min(self.legs);
        let for_waiting = self.reserved * waiting / self.legs.max(1.0);
        let needed = self.reserved.max(self.reported) - for_waiting;
        let requests = self.legs - waiting + f64::from(survey.waiting[WaitReason::Decode as usize]);
        let by_kv = (self.capacity > 0.0).then(|| needed / self.capacity);
        // Slots that have never been full are taken to be like those that have.
        let sequences = self.max_sequences * self.slots / self.limited_slots;
        let by_sequences = (sequences > 0.0).then(|| requests / sequences);
        RoleLoad {
            workers: self.workers,
            requests,
            ratio: by_kv.into_iter().chain(by_sequences).reduce(f64::max),
            waiting: survey.for_reasons(&[WaitReason::Decode]),
            working_set: None,
        }
    }
}

impl Utilization {
    pub fn sample(&mut self, snapshot: &Snapshot, shared: &Shared) {
        let (estimates, surveys) = (
            &shared.planner.router.estimates,
            shared.scheduler.slots.survey(snapshot),
        );
        let mut sums = BTreeMap::<_, Sums>::new();
        for view in snapshot.views().iter().filter(|view| view.serving) {
            if let Some(model) = &view.info.model {
                let role = view.worker.spec.role.name();
                sums.entry((model, role))
                    .or_default()
                    .add(view, &estimates.of(view.family));
            }
        }
        let prefill = Role::Prefill.name();
        let sampled = sums.iter().map(|(&(model, role), own)| {
            let survey = surveys.get(&own.family).copied().unwrap_or_default();
            let now = if role == prefill {
                own.as_prefill(
                    survey,
                    estimates.of(own.family).timing.tokens_per_estimate(),
                )
            } else {
                own.as_decode(
                    sums.get(&(model, prefill)).map_or(0.0, |sums| sums.legs),
                    survey,
                )
            };
            let key = (model.clone(), role);
            let before = self.0.get(&key).unwrap_or(&now);
            (key, now.clone().averaged_with(before))
        });
        self.0 = sampled.collect();
    }

    pub fn iter(&self) -> impl Iterator<Item = (&str, &'static str, &RoleLoad)> {
        self.0
            .iter()
            .map(|((model, role), load)| (&**model, *role, load))
    }

    pub fn record(&self) {
        for (model, role, load) in self.iter() {
            let labels = [("model", model.to_owned()), ("role", role.to_owned())];
            gauge!(series::ROLE_WORKERS, &labels).set(load.workers);
            gauge!(series::ROLE_REQUESTS, &labels).set(load.requests);
            if let Some(ratio) = load.ratio {
                gauge!(series::ROLE_UTILIZATION, &labels).set(ratio);
            }
            for &(reason, count) in &load.waiting {
                gauge!(series::WAITING, "model" => model.to_owned(), "reason" => reason.label())
                    .set(count);
            }
            if let Some([working_set, size]) = load.working_set {
                gauge!(series::WORKING_SET, &labels[..1]).set(working_set);
                gauge!(series::PREFIX_CACHES, &labels[..1]).set(size);
            }
        }
    }
}

impl RoleLoad {
    fn averaged_with(self, before: &Self) -> Self {
        let average = |old: f64, new: f64| old + (new - old) / SAMPLES_AVERAGED;
        Self {
            requests: average(before.requests, self.requests),
            ratio: self
                .ratio
                .map(|ratio| average(before.ratio.unwrap_or(ratio), ratio)),
            ..self
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn decode_counts_only_the_requests_whose_prompts_are_done() {
        // Legs, how many of them wait for prefill, tokens reserved and reported, and the result.
        for (legs, waiting, reserved, reported, expected) in [
            (10.0, 0.0, 500.0, 400.0, 0.5),
            (10.0, 0.0, 100.0, 900.0, 0.9),
            (20.0, 19.0, 2000.0, 1000.0, 0.1),
            (20.0, 0.0, 2000.0, 1000.0, 2.0),
            (0.0, 3.0, 0.0, 0.0, 0.0),
        ] {
            let sums = Sums {
                legs,
                reserved,
                reported,
                capacity: 1000.0,
                ..Sums::default()
            };
            assert_eq!(
                sums.as_decode(waiting, Survey::default()).ratio,
                Some(expected)
            );
        }
    }
}
