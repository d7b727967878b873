//! What a simulated worker has seen. It outlives restarts, and tests read it from other threads.

use std::{
    collections::BTreeSet,
    sync::{
        Mutex,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
};

use bytes::Bytes;
use hyper::HeaderMap;
use serde_json::Value;

use super::cache::RankCache;

const MAX_VIOLATIONS_KEPT: usize = 20;

/// One request, as it arrived.
#[derive(Clone, Debug)]
pub struct Leg {
    pub target: String,
    pub headers: HeaderMap,
    pub body: Bytes,
}

impl Leg {
    pub fn json(&self) -> Value {
        serde_json::from_slice(&self.body).expect("the leg is JSON")
    }

    pub fn text(&self) -> &str {
        std::str::from_utf8(&self.body).expect("the leg is UTF-8")
    }

    pub fn params(&self) -> Value {
        self.json()["kv_transfer_params"].take()
    }

    pub fn header(&self, name: &str) -> Option<&str> {
        self.headers.get(name).and_then(|value| value.to_str().ok())
    }
}

#[derive(Default)]
pub struct Counter(AtomicU64);

impl Counter {
    pub fn get(&self) -> u64 {
        self.0.load(Relaxed)
    }

    pub(super) fn add(&self, amount: u64) {
        self.0.fetch_add(amount, Relaxed);
    }

    pub(super) fn subtract(&self, amount: u64) {
        self.0.fetch_sub(amount, Relaxed);
    }
}

#[derive(Default)]
pub struct Observed {
    pub blocks_used: Counter,
    pub running: Counter,
    /// Blocks that only the worker's own timeout freed, counted by request.
    pub expired_holds: Counter,
    pub transfers: Counter,
    /// Prompts whose blocks it has kept for another worker.
    pub handed_over: Counter,
    /// Transfers that were lost because the peer had restarted at its old handshake port.
    pub stale_transfers: Counter,
    /// READs that began after prefill had let go of the blocks.
    pub late_reads: Counter,
    /// Engines that died of a transfer.
    pub deaths: Counter,
    pub tokens_generated: Counter,
    /// Prompt tokens that a prefix cache had, and that it lacked.
    pub tokens_cached: Counter,
    pub tokens_computed: Counter,
    /// Prompt tokens that decode lacked, and so had to get from prefill.
    pub tokens_fetched: Counter,
    /// Messages of KV events, including those that no subscriber got.
    pub kv_messages: Counter,
    /// Present subscriptions, summed over the ranks.
    pub kv_subscribers: Counter,
    /// Replays that were sent to their end.
    pub kv_replays: Counter,
    /// By rank.
    pub caches: Mutex<Vec<RankCache>>,
    pub health_checks: Counter,
    /// The queries of health checks, by which a test can tell who made them.
    pub probers: Mutex<BTreeSet<String>>,
    /// Requests for a fingerprint that it has answered.
    pub probes: Counter,
    pub scrapes: Counter,
    pub model_listings: Counter,
    pub connections: Counter,
    /// Connections that the fault `deaf-notify` has struck.
    pub unheard_notifiers: Counter,
    pub bytes_received: Counter,
    pub bytes_sent: Counter,
    /// For each `x-sim-label`, the prompt and output tokens of each leg that decode has run.
    pub work: Mutex<std::collections::HashMap<String, Vec<u64>>>,
    pub violation_count: Counter,
    pub(super) legs: Mutex<Vec<Leg>>,
    pub(super) notices: Mutex<Vec<String>>,
    violations: Mutex<Vec<String>>,
}

impl Observed {
    /// Notes something that would hang, kill or corrupt a real engine, or comes close to it.
    pub(super) fn violation(&self, what: String) {
        self.violation_count.add(1);
        let mut kept = self.violations.lock().unwrap();
        if kept.len() < MAX_VIOLATIONS_KEPT {
            kept.push(what);
        }
    }

    /// Returns the violations so far and forgets them.
    pub fn take_violations(&self) -> Vec<String> {
        std::mem::take(&mut self.violations.lock().unwrap())
    }

    /// Every request but the probes, if the worker records them.
    pub fn legs(&self) -> Vec<Leg> {
        self.legs.lock().unwrap().clone()
    }

    /// The types of the notify messages that came from the proxy, if the worker records them.
    pub fn notices(&self) -> Vec<String> {
        self.notices.lock().unwrap().clone()
    }
}
