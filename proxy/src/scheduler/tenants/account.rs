//! What one tenant is using. An account outlasts new versions of the tenants file.

use std::{
    collections::BTreeMap,
    sync::{Arc, Mutex},
    time::Duration,
};

use serde::{Deserialize, Serialize};
use tokio::time::Instant;

use super::token_counts::TokenCounts;
use crate::{error::Error, scheduler::bucket::TokenBucket, util::lock};

const MINUTE: f64 = 60.0;
/// Whatever a worker or a peer reports, a tenant is never shut out for longer.
pub(super) const MAX_DEBT_MINUTES: f64 = 60.0;

#[derive(Clone, Default)]
pub(crate) struct Account {
    /// Requests that are open at this daemon, whether they run or wait.
    pub requests: u32,
    pub peer_requests: u32,
    pub tokens: TokenCounts,
    /// The length of its recent answers.
    pub(super) mean_output: Option<f64>,
    /// Requests that have ended, by the label of their outcome.
    pub outcomes: BTreeMap<&'static str, u64>,
    /// Its part of `--max-buffered-bytes`, and of `--rate-limit-tokens-per-second`.
    pub memory: usize,
    pub rate: TokenBucket,
    /// Holds one minute's tokens. A request's size is known only at its end, so the bucket can be
    /// overdrawn, and later requests then wait for it.
    pub(super) bucket: TokenBucket,
    /// The limit in force, also for requests from before a reload. With none it is 0, and nothing is ever owed.
    pub(super) per_minute: f64,
    /// The part of that bucket's use which peers reported late.
    pub(super) reported_late: TokenBucket,
    /// All that this process has taken from that bucket, and how much of it peers have been told.
    pub(super) spent: i64,
    pub(super) reported: i64,
    pub(super) has_changed: bool,
}

impl Account {
    pub(super) fn owed(&mut self, now: Instant) -> f64 {
        let owed = self.bucket.used(self.per_minute / MINUTE, now);
        let excess = (owed - self.per_minute * MAX_DEBT_MINUTES).max(0.0);
        self.bucket.add(-excess);
        owed - excess
    }

    pub(super) fn check_has_tokens(&mut self, now: Instant) -> Result<(), Error> {
        let minutes_empty = self.owed(now) / self.per_minute - 1.0;
        Duration::try_from_secs_f64(minutes_empty * MINUTE)
            .map_or(Ok(()), |wait| Err(Error::OutOfTokens(wait)))
    }

    /// Returns how many were taken, which the limit on a debt can make fewer.
    pub(super) fn spend(&mut self, tokens: i64, now: Instant) -> i64 {
        let room = self.per_minute * MAX_DEBT_MINUTES - self.owed(now);
        let taken = tokens.min(room as i64);
        self.bucket.add(taken as f64);
        taken
    }

    /// `known` is the total in the last report from the same process.
    pub(super) fn hear(&mut self, report: TenantReport, known: Option<i64>, now: Instant) {
        let Some(totals) = report.totals else {
            self.spend(report.spent_tokens, now);
            return;
        };
        let owed = i64::try_from(totals.owed).unwrap_or(i64::MAX);
        let Some(known) = known else {
            let behind = owed - self.owed(now) as i64;
            self.spend(report.spent_tokens.max(behind), now);
            return;
        };
        let all = totals.spent.wrapping_sub(known);
        let fresh = report.spent_tokens.max(0).min(all);
        // What was spent long ago has been refilled since, and each peer's debt includes the others' spending.
        let still_owed = owed - self.reported_late.used(self.per_minute / MINUTE, now) as i64;
        let late = (all - fresh).min(still_owed).max(0);
        self.reported_late.add(late as f64);
        self.spend(fresh + late, now);
    }
}

/// What a daemon tells its peers about a tenant that has limits.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct TenantReport {
    /// The hash of its name.
    pub tenant: u64,
    /// All that the sender has open.
    pub requests: u32,
    /// Since the sender's last report. A corrected estimate can make it negative.
    pub spent_tokens: i64,
    /// The format makes them optional.
    pub totals: Option<SpentTotals>,
}

/// These mend any reports that were lost.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct SpentTotals {
    /// Since the sender started.
    pub spent: i64,
    /// What the sender's bucket lacks now.
    pub owed: u64,
}

/// One peer's open requests of a tenant. They count towards its limit until this is dropped.
pub(crate) struct PeerRequests {
    account: Arc<Mutex<Account>>,
    count: u32,
}

impl PeerRequests {
    pub(super) fn new(account: &Arc<Mutex<Account>>, count: u32) -> Self {
        // The sum over all peers must fit too.
        let count = count.min(1 << 20);
        lock(account).peer_requests += count;
        let account = account.clone();
        Self { account, count }
    }
}

impl Drop for PeerRequests {
    fn drop(&mut self) {
        lock(&self.account).peer_requests -= self.count;
    }
}
