//! Measures how busy each role is for each model, so that an autoscaler can tell which one is short.
//!
//! A prefill slot is busy while it has a request. A decode slot is as busy as its KV cache is full.
//! With concurrent legs, decode takes blocks for a request that still waits for prefill, and reports it
//! as waiting too. That share of decode's load is prefill's doing, and is left out.

use std::collections::BTreeMap;

use metrics::gauge;

use crate::{
    fleet::{Snapshot, WorkerView},
    observe::series,
    role::Role,
};

/// At two samples a second, the averages cover about ten seconds.
const SAMPLES_AVERAGED: f64 = 20.0;

/// The key is the model and the role's name.
#[derive(Default)]
pub(crate) struct Utilization(BTreeMap<(String, &'static str), RoleLoad>);

#[derive(Clone, Copy, Default)]
pub(crate) struct RoleLoad {
    pub workers: u32,
    pub requests: f64,
    /// `None` if no decode worker reports the size of its cache.
    pub ratio: Option<f64>,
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
}

impl Sums {
    fn add(&mut self, view: &WorkerView) {
        let (worker, reports) = (&view.worker, view.worker.reports());
        self.workers += 1;
        let loads = worker.loads.iter().take(view.rank_count().into());
        for (rank, load) in loads.enumerate() {
            self.slots += 1.0;
            self.busy_slots += f64::from(load.requests().min(1));
            self.legs += f64::from(load.known_legs());
            if let Some(report) = reports.get(rank)
                && let Some(capacity) = report.kv_tokens.map(f64::from)
            {
                self.capacity += capacity;
                self.reserved += load.known_context() as f64;
                self.reported += report.kv_usage * capacity;
            }
        }
    }

    fn as_prefill(self) -> RoleLoad {
        RoleLoad {
            workers: self.workers,
            requests: self.legs,
            ratio: Some(self.busy_slots / self.slots),
        }
    }

    /// `prefill_legs` of its legs still wait for their prompts.
    fn as_decode(self, prefill_legs: f64) -> RoleLoad {
        let waiting = prefill_legs.min(self.legs);
        let for_waiting = self.reserved * waiting / self.legs.max(1.0);
        let needed = self.reserved.max(self.reported) - for_waiting;
        RoleLoad {
            workers: self.workers,
            requests: self.legs - waiting,
            ratio: (self.capacity > 0.0).then(|| needed / self.capacity),
        }
    }
}

impl Utilization {
    pub fn sample(&mut self, snapshot: &Snapshot) {
        let mut sums = BTreeMap::<_, Sums>::new();
        for view in snapshot.views().iter().filter(|view| view.serving) {
            if let Some(model) = &view.info.model {
                let role = view.worker.spec.role.name();
                sums.entry((model, role)).or_default().add(view);
            }
        }
        let prefill = Role::Prefill.name();
        let sampled = sums.iter().map(|(&(model, role), own)| {
            let now = if role == prefill {
                own.as_prefill()
            } else {
                own.as_decode(sums.get(&(model, prefill)).map_or(0.0, |sums| sums.legs))
            };
            let key = (model.clone(), role);
            let before = self.0.get(&key).copied().unwrap_or(now);
            (key, now.averaged_with(before))
        });
        self.0 = sampled.collect();
    }

    pub fn iter(&self) -> impl Iterator<Item = (&str, &'static str, RoleLoad)> {
        self.0
            .iter()
            .map(|((model, role), load)| (&**model, *role, *load))
    }

    pub fn record(&self) {
        for (model, role, load) in self.iter() {
            let labels = [("model", model.to_owned()), ("role", role.to_owned())];
            gauge!(series::ROLE_WORKERS, &labels).set(load.workers);
            gauge!(series::ROLE_REQUESTS, &labels).set(load.requests);
            if let Some(ratio) = load.ratio {
                gauge!(series::ROLE_UTILIZATION, &labels).set(ratio);
            }
        }
    }
}

impl RoleLoad {
    fn averaged_with(self, before: Self) -> Self {
        let average = |old: f64, new: f64| old + (new - old) / SAMPLES_AVERAGED;
        Self {
            workers: self.workers,
            requests: average(before.requests, self.requests),
            ratio: self
                .ratio
                .map(|ratio| average(before.ratio.unwrap_or(ratio), ratio)),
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
            assert_eq!(sums.as_decode(waiting).ratio, Some(expected));
        }
    }
}
