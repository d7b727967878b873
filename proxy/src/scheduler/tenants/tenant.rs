//! One tenant, and the checks of its requests against its limits.

use std::{
    mem::{replace, take},
    sync::{Arc, Mutex},
    time::Duration,
};

use tokio::{sync::Notify, time::Instant};

use super::{
    account::{Account, MAX_DEBT_MINUTES},
    file::TenantSettings,
};
use crate::{
    error::{Error, Outcome},
    scheduler::{CountedBy, PeerRequests, SpentTotals, TenantReport, Tokens},
    util::{hash, lock},
};

/// An answer is taken to be this long until the tenant has had one.
const UNKNOWN_OUTPUT: u64 = 256;
const ANSWERS_AVERAGED: f64 = 16.0;

/// How a tenant stands among the others, for the limits that all share.
#[derive(Clone, Copy, Default)]
pub(crate) struct Standing {
    /// How many different priorities are above its own.
    pub higher_priorities: u32,
    /// Whether it has the highest priority, and some tenant a lower one.
    pub outranks_others: bool,
    /// The shortest `itl_target_ms` at its priority or above.
    pub strictest_gap: Option<Duration>,
    /// Its weight, as a part of all weights.
    pub share: f64,
}

pub(crate) struct Tenant {
    pub name: Arc<str>,
    /// Names the tenant in hints.
    pub hash: u64,
    /// Tenants with the same scope find each other's prefixes and media in the workers' caches.
    pub cache_scope: String,
    pub settings: TenantSettings,
    pub standing: Standing,
    pub(super) account: Arc<Mutex<Account>>,
    /// Notified when there is something to tell the peers.
    changed: Arc<Notify>,
}

impl Tenant {
    /// `previous` is the tenant of this name in the file's last version.
    pub(super) fn new(
        name: &str,
        settings: TenantSettings,
        standing: Standing,
        previous: Option<&Self>,
        changed: &Arc<Notify>,
    ) -> Self {
        let account = previous.map_or_else(Arc::default, |old| old.account.clone());
        lock(&account).per_minute = settings
            .max_tokens_per_minute
            .map_or(0.0, |limit| limit.get() as f64);
        Self {
            name: name.into(),
            hash: hash::of(name.as_bytes()),
            // No tenant's name has a colon.
            cache_scope: match &settings.shared_cache {
                Some(shared) => format!("shared:{}", shared.get_ref()),
                None => name.to_owned(),
            },
            settings,
            standing,
            account,
            changed: changed.clone(),
        }
    }

    pub fn is_limited_to_some_models(&self) -> bool {
        self.settings.models.is_some()
    }

    pub fn may_use(&self, model: Option<&str>) -> bool {
        let models = self.settings.models.as_ref();
        models.is_none_or(|models| model.is_some_and(|model| models.contains(model)))
    }

    /// How full this tenant may make a limit that all share, from 0 to 1. A quarter is kept for the highest
    /// priority, and an eighth for those within their share. `part_used` is also given that share.
    pub fn ceiling(&self, part_used: impl FnOnce(&mut Account, f64) -> f64) -> f64 {
        let share = self.standing.share;
        let is_within_share = part_used(&mut lock(&self.account), share) <= share;
        let is_top = self.standing.higher_priorities == 0;
        let for_priority = if is_top { 0.0 } else { 0.25 };
        1.0 - for_priority - if is_within_share { 0.0 } else { 0.125 }
    }

    /// Counts a request until the result is dropped, unless that would break a limit.
    pub fn admit(self: &Arc<Self>, needs_tokens: bool) -> Result<OpenRequest, Error> {
        let mut account = lock(&self.account);
        let open = account.requests + account.peer_requests;
        if (self.settings.max_concurrent_requests).is_some_and(|limit| open >= limit.get()) {
            return Err(Error::Overloaded(
                "the tenant's max_concurrent_requests are open",
            ));
        }
        if needs_tokens {
            account.check_has_tokens(Instant::now())?;
        }
        account.requests += 1;
        self.note_change(&mut account);
        Ok(OpenRequest {
            tenant: self.clone(),
            charged: 0,
            used: 0,
        })
    }

    pub fn update(&self, change: impl FnOnce(&mut Account)) {
        change(&mut lock(&self.account));
    }

    /// How many tokens a request is likely to generate.
    pub fn typical_output(&self, max_tokens: Option<u64>) -> u64 {
        let mean = lock(&self.account).mean_output;
        mean.map_or(UNKNOWN_OUTPUT, |mean| mean as u64)
            .min(max_tokens.unwrap_or(u64::MAX))
    }

    pub fn count_outcome(&self, outcome: Outcome) {
        self.update(|account| *account.outcomes.entry(outcome.label()).or_default() += 1);
    }

    pub fn account(&self) -> Account {
        lock(&self.account).clone()
    }

    fn has_limits(&self) -> bool {
        let settings = &self.settings;
        settings.max_concurrent_requests.is_some() || settings.max_tokens_per_minute.is_some()
    }

    fn note_change(&self, account: &mut Account) {
        if self.has_limits() {
            account.has_changed = true;
            self.changed.notify_one();
        }
    }

    /// With `only_changes`, `None` unless something has changed since the last such call. Otherwise `None`
    /// if the tenant has nothing open and owes nothing.
    pub(super) fn report(&self, only_changes: bool) -> Option<TenantReport> {
        let account = &mut *self.has_limits().then(|| lock(&self.account))?;
        let (spent, owed) = (account.spent, account.owed(Instant::now()) as u64);
        let (is_due, earlier) = if only_changes {
            (
                take(&mut account.has_changed),
                replace(&mut account.reported, spent),
            )
        } else {
            (account.requests > 0 || owed > 0, spent)
        };
        is_due.then_some(TenantReport {
            tenant: self.hash,
            requests: account.requests,
            spent_tokens: spent.wrapping_sub(earlier),
            totals: Some(SpentTotals { spent, owed }),
        })
    }

    /// For a sibling, which must hear of a tenant before it spends anything. `None` if it has no limits.
    pub(super) fn totals(&self) -> Option<TenantReport> {
        let account = &mut *self.has_limits().then(|| lock(&self.account))?;
        let totals = SpentTotals {
            spent: account.spent,
            owed: account.owed(Instant::now()) as u64,
        };
        Some(TenantReport {
            tenant: self.hash,
            requests: account.requests,
            spent_tokens: 0,
            totals: Some(totals),
        })
    }

    /// `known` is the total in the last report from the same process.
    pub(super) fn hear(&self, report: TenantReport, known: Option<i64>) -> PeerRequests {
        lock(&self.account).hear(report, known, Instant::now());
        PeerRequests::new(&self.account, report.requests)
    }
}

/// A request that counts against its tenant's limits. In the end it is charged for what it has used.
pub(crate) struct OpenRequest {
    tenant: Arc<Tenant>,
    /// What it has really taken from the bucket, and so the most that it can give back.
    charged: i64,
    used: u64,
}

impl OpenRequest {
    /// Charges an estimate. Other requests may have emptied the bucket during this one's upload.
    pub fn reserve(&mut self, tokens: u64) -> Result<(), Error> {
        let tenant = self.tenant.clone();
        let mut account = lock(&tenant.account);
        account.check_has_tokens(Instant::now())?;
        // An estimate must leave room in the debt for what other requests really use.
        let most = account.per_minute * MAX_DEBT_MINUTES / 2.0;
        self.charge(&mut account, tokens.min(most as u64));
        Ok(())
    }

    pub fn count(&mut self, model: &str, counted_by: CountedBy, tokens: Tokens) {
        let tenant = self.tenant.clone();
        let mut account = lock(&tenant.account);
        account.tokens.add(model, counted_by, tokens);
        if tokens.output > 0 {
            let output = tokens.output.min(u32::MAX.into()) as f64;
            let mean = account.mean_output.get_or_insert(output);
            *mean += (output - *mean) / ANSWERS_AVERAGED;
        }
        self.used = self.used.saturating_add(tokens.total());
        self.charge(&mut account, self.used.max(self.charged as u64));
    }

    fn charge(&mut self, account: &mut Account, total: u64) {
        let more = i64::try_from(total).unwrap_or(i64::MAX) - self.charged;
        let taken = account.spend(more, Instant::now());
        self.charged += taken;
        account.spent = account.spent.wrapping_add(taken);
        self.tenant.note_change(account);
    }
}

impl Drop for OpenRequest {
    fn drop(&mut self) {
        let tenant = self.tenant.clone();
        let mut account = lock(&tenant.account);
        account.requests -= 1;
        self.charge(&mut account, self.used);
    }
}

#[cfg(test)]
mod tests {

    use super::*;

    fn limited_to(per_minute: u64, previous: Option<&Tenant>) -> Arc<Tenant> {
        let settings = toml::from_str(&format!("max_tokens_per_minute = {per_minute}")).unwrap();
        let standing = Standing {
            share: 1.0,
            ..Standing::default()
        };
        Tenant::new("a", settings, standing, previous, &Arc::default()).into()
    }

    fn count_prompt(request: &mut OpenRequest, prompt: u64) {
        let tokens = Tokens {
            prompt,
            ..Tokens::default()
        };
        request.count("m", CountedBy::Worker, tokens);
    }

    #[test]
    fn the_bucket_holds_a_minute_and_an_overdraft_is_paid_off_at_its_rate() {
        let (account, start) = (&mut limited_to(600, None).account(), Instant::now());
        let after = |seconds| start + Duration::from_secs(seconds);
        let wait = |account: &mut Account, seconds| match account.check_has_tokens(after(seconds)) {
            Err(Error::OutOfTokens(wait)) => Some(wait.as_secs_f64().round()),
            _ => None,
        };
        account.spend(599, start);
        assert_eq!(wait(account, 0), None);
        account.spend(301, start);
        assert_eq!(
            [10, 31].map(|seconds| wait(account, seconds)),
            [Some(20.0), None]
        );

        // Neither idle time nor a refund fills it beyond a minute's worth.
        account.spend(-5000, after(1000));
        account.spend(610, after(1000));
        assert_eq!(wait(account, 1000), Some(1.0));
        account.spend(i64::MAX, after(1000));
        assert_eq!(wait(account, 5000), None);
    }

    #[test]
    fn a_refund_is_no_more_than_its_charge_and_a_debt_is_kept_in_tokens() {
        let tenant = limited_to(1, None);
        let [mut served, mut refused] = [(); 2].map(|()| tenant.admit(true).unwrap());
        count_prompt(&mut served, 50);
        tenant.update(|account| refused.charge(account, 1 << 40));
        drop(refused);
        assert!(tenant.admit(true).is_err());
        assert!(limited_to(100, Some(&tenant)).admit(true).is_ok());
    }

    #[test]
    fn a_later_report_mends_those_that_were_lost() {
        let (sender, receiver) = (limited_to(100, None), limited_to(100, None));
        let spend = |prompt| count_prompt(&mut sender.admit(true).unwrap(), prompt);
        spend(10);
        drop(receiver.hear(sender.report(true).unwrap(), None));
        spend(1000);
        let _lost = sender.report(true);
        assert!(receiver.admit(true).is_ok());
        drop(receiver.hear(sender.report(false).unwrap(), Some(10)));
        assert!(receiver.admit(true).is_err());
    }
}
