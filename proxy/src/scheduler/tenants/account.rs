//! What one tenant is using. An account outlasts new versions of the tenants file.

use std::{
    collections::BTreeMap,
    sync::{Arc, Mutex},
};

use super::token_counts::TokenCounts;
use crate::{scheduler::bucket::TokenBucket, util::lock};

#[derive(Clone, Default)]
pub(crate) struct Account {
    /// Requests that are open at this daemon, whether they run or wait.
    pub requests: u32,
    pub peer_requests: u32,
    pub tokens: TokenCounts,
    /// Requests that have ended, by the label of their outcome.
    pub outcomes: BTreeMap<&'static str, u64>,
    /// Its part of `--max-buffered-bytes`, and of `--rate-limit-tokens-per-second`.
    pub memory: usize,
    pub rate: TokenBucket,
    /// Holds one minute's tokens. A request's size is known only at its end, so the bucket can be
    /// overdrawn, and later requests then wait for it.
    pub(super) bucket: TokenBucket,
    /// All that this process has taken from that bucket, and how much of it peers have been told.
    pub(super) spent: i64,
    pub(super) reported: i64,
    pub(super) has_changed: bool,
}

/// What a daemon tells its peers about a tenant that has limits.
#[derive(Clone, Copy, Debug, PartialEq)]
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
#[derive(Clone, Copy, Debug, PartialEq)]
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
