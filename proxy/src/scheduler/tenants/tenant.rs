//! One tenant, and the checks of its requests against its limits.

use std::sync::{Arc, Mutex};

use tokio::{sync::Notify, time::Instant};

use super::{
    account::{Account, PeerRequests, TenantReport},
    file::TenantSettings,
    token_counts::{CountedBy, Tokens},
};
use crate::{
    error::{Error, Outcome},
    util::{hash, lock},
};

pub(crate) struct Tenant {
    pub name: Arc<str>,
    /// Names the tenant in hints.
    pub hash: u64,
    /// Tenants with the same scope find each other's prefixes and media in the workers' caches.
    pub cache_scope: String,
    pub settings: TenantSettings,
    account: Arc<Mutex<Account>>,
    /// Notified when there is something to tell the peers.
    changed: Arc<Notify>,
}

impl Tenant {
    /// `previous` is the tenant of this name in the file's last version.
    pub(super) fn new(
        name: &str,
        settings: TenantSettings,
        previous: Option<&Self>,
        changed: &Arc<Notify>,
    ) -> Self {
        Self {
            name: name.into(),
            hash: hash::of(name.as_bytes()),
            // No tenant's name has a colon.
            cache_scope: (settings.shared_cache.as_ref()).map_or_else(
                || name.to_owned(),
                |shared| format!("shared:{}", shared.get_ref()),
            ),
            settings,
            account: previous.map(|old| old.account.clone()).unwrap_or_default(),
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

    /// Counts a request until the result is dropped, unless that would break a limit.
    pub fn admit(self: &Arc<Self>) -> Result<OpenRequest, Error> {
        let (settings, mut account) = (&self.settings, lock(&self.account));
        let open = account.requests + account.peer_requests;
        if (settings.max_concurrent_requests).is_some_and(|limit| open >= limit.get()) {
            return Err(Error::Overloaded(
                "the tenant's max_concurrent_requests are open",
            ));
        }
        if settings.max_tokens_per_minute.is_some()
            && let Some(wait) = account.bucket.empty_for(Instant::now())
        {
            return Err(Error::OutOfTokens(wait));
        }
        account.requests += 1;
        self.note_change(&mut account, 0);
        Ok(OpenRequest {
            tenant: self.clone(),
            charged: 0,
        })
    }

    pub fn count_outcome(&self, outcome: Outcome) {
        let mut account = lock(&self.account);
        *account.outcomes.entry(outcome.label()).or_default() += 1;
    }

    pub fn account(&self) -> Account {
        lock(&self.account).clone()
    }

    fn has_limits(&self) -> bool {
        let settings = &self.settings;
        settings.max_concurrent_requests.is_some() || settings.max_tokens_per_minute.is_some()
    }

    fn spend(&self, account: &mut Account, tokens: i64) {
        if let Some(rate) = self.settings.max_tokens_per_minute {
            account.bucket.spend(tokens, rate, Instant::now());
        }
    }

    fn note_change(&self, account: &mut Account, spent_tokens: i64) {
        if self.has_limits() {
            let earlier = account.unreported.unwrap_or(0);
            account.unreported = Some(earlier.saturating_add(spent_tokens));
            self.changed.notify_one();
        }
    }

    /// What has changed since the last call.
    pub(super) fn take_change(&self) -> Option<TenantReport> {
        let mut account = self.has_limits().then(|| lock(&self.account))?;
        let spent_tokens = account.unreported.take()?;
        Some(self.report(&account, spent_tokens))
    }

    pub(super) fn open_requests(&self) -> Option<TenantReport> {
        let account = self.has_limits().then(|| lock(&self.account))?;
        (account.requests > 0).then(|| self.report(&account, 0))
    }

    fn report(&self, account: &Account, spent_tokens: i64) -> TenantReport {
        TenantReport {
            tenant: self.hash,
            requests: account.requests,
            spent_tokens,
        }
    }

    pub(super) fn hear(&self, report: TenantReport) -> PeerRequests {
        self.spend(&mut lock(&self.account), report.spent_tokens);
        PeerRequests::new(&self.account, report.requests)
    }
}

/// A request that counts against its tenant's limits.
pub(crate) struct OpenRequest {
    tenant: Arc<Tenant>,
    charged: i64,
}

impl OpenRequest {
    /// Brings the request's charge against `max_tokens_per_minute` to this figure.
    pub fn charge(&mut self, tokens: u64) {
        let tokens = tokens.try_into().unwrap_or(i64::MAX);
        let more = tokens - std::mem::replace(&mut self.charged, tokens);
        let mut account = lock(&self.tenant.account);
        self.tenant.spend(&mut account, more);
        self.tenant.note_change(&mut account, more);
    }

    pub fn count_tokens(&self, model: &str, source: CountedBy, tokens: Tokens) {
        lock(&self.tenant.account).tokens.add(model, source, tokens);
    }
}

impl Drop for OpenRequest {
    fn drop(&mut self) {
        let mut account = lock(&self.tenant.account);
        account.requests -= 1;
        self.tenant.note_change(&mut account, 0);
    }
}
