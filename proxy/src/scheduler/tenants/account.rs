//! What one tenant is using. An account outlasts new versions of the tenants file.

use std::{
    collections::BTreeMap,
    num::NonZeroU64,
    sync::{Arc, Mutex},
    time::Duration,
};

use tokio::time::Instant;

use super::token_counts::TokenCounts;
use crate::util::lock;

const MINUTE: f64 = 60.0;

#[derive(Clone, Default)]
pub(crate) struct Account {
    /// Requests that are open at this daemon, whether they run or wait.
    pub requests: u32,
    pub peer_requests: u32,
    pub tokens: TokenCounts,
    /// Requests that have ended, by the label of their outcome.
    pub outcomes: BTreeMap<&'static str, u64>,
    pub(super) bucket: TokenBucket,
    /// What peers have yet to hear: `None` if nothing has changed, or else the tokens spent.
    pub(super) unreported: Option<i64>,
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
}

/// Holds one minute's tokens. A request's size is known only at its end, so the bucket can be
/// overdrawn, and later requests then wait for it.
#[derive(Clone, Default)]
pub(super) struct TokenBucket {
    /// When it will be full again.
    full_at: Option<Instant>,
}

impl TokenBucket {
    /// Whatever a worker or a peer reports, a tenant is never shut out for longer.
    const MAX_DEBT: Duration = Duration::from_secs(3600);

    pub fn spend(&mut self, tokens: i64, per_minute: NonZeroU64, now: Instant) {
        let seconds = self.until_full(now) + MINUTE * tokens as f64 / per_minute.get() as f64;
        let seconds = seconds.clamp(0.0, Self::MAX_DEBT.as_secs_f64());
        self.full_at = Some(now + Duration::from_secs_f64(seconds));
    }

    /// How long it stays empty, if it is.
    pub fn empty_for(&self, now: Instant) -> Option<Duration> {
        Duration::try_from_secs_f64(self.until_full(now) - MINUTE).ok()
    }

    fn until_full(&self, now: Instant) -> f64 {
        self.full_at.map_or(0.0, |at| (at - now).as_secs_f64())
    }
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_bucket_holds_a_minute_and_an_overdraft_is_paid_off_at_its_rate() {
        let (mut bucket, rate, start) = (
            TokenBucket::default(),
            600.try_into().unwrap(),
            Instant::now(),
        );
        let after = |seconds| start + Duration::from_secs(seconds);
        bucket.spend(599, rate, start);
        assert_eq!(bucket.empty_for(start), None);
        bucket.spend(301, rate, start);
        assert_eq!(
            bucket
                .empty_for(after(10))
                .map(|wait| wait.as_secs_f64().round()),
            Some(20.0)
        );
        assert_eq!(bucket.empty_for(after(31)), None);

        // Neither idle time nor a refund fills it beyond a minute's worth.
        bucket.spend(-5000, rate, after(1000));
        bucket.spend(610, rate, after(1000));
        assert_eq!(bucket.empty_for(after(1000)), Some(Duration::from_secs(1)));
        bucket.spend(i64::MAX, rate, after(1000));
        assert_eq!(bucket.empty_for(after(5000)), None);
    }
}
