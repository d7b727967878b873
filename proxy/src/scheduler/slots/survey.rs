//! Counts the requests that wait for slots, for the series and the status page.

use std::collections::HashMap;

use super::SlotScheduler;
use crate::{body::labelled, fleet::Snapshot, routing::planner::pool_name};

labelled! {
    /// What kept a request waiting.
    enum WaitReason {
        Prefill = "prefill",
        Decode = "decode",
        Cache = "cache",
    }
}

/// What waits for one family of workers.
#[derive(Clone, Copy, Default)]
pub(crate) struct Survey {
    /// This daemon's requests, by their [`WaitReason`].
    pub waiting: [u32; WaitReason::ALL.len()],
    /// The length of every daemon's cold prompts.
    pub cold_tokens: u64,
}

impl Survey {
    pub fn for_reasons(&self, reasons: &[WaitReason]) -> Vec<(WaitReason, u32)> {
        reasons
            .iter()
            .map(|&reason| (reason, self.waiting[reason as usize]))
            .collect()
    }
}

impl SlotScheduler {
    /// By family.
    pub fn survey(&self, snapshot: &Snapshot) -> HashMap<u64, Survey> {
        let mut families = HashMap::new();
        for view in snapshot.views() {
            for group in [None, Some(view.group.key.hash)] {
                let pools = [false, true]
                    .map(|are_prefill| pool_name(Some(view.family), group, are_prefill));
                families.extend(pools.map(|pool| (pool, view.family)));
            }
        }
        let mut surveys = HashMap::<_, Survey>::new();
        self.queue.read(|orders| {
            for (order, &family) in orders
                .iter()
                .filter_map(|(pool, order)| Some((order, families.get(pool)?)))
            {
                let survey = surveys.entry(family).or_default();
                survey.cold_tokens = survey.cold_tokens.saturating_add(order.cold_tokens());
                for waiter in order.waiters() {
                    survey.waiting[order.reason_for(waiter) as usize] += 1;
                }
            }
        });
        surveys
    }
}
