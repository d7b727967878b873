//! Tenants' counters, which invoices are made from.
//!
//! Every process of a takeover adds its counts to one shared table, and only that table is exported. So a value never
//! falls, whichever process answers a scrape, and a replaced process's last streams are counted.

mod shared_file;
mod table;

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    fs::File,
    io,
    net::IpAddr,
    os::fd::OwnedFd,
    sync::{Arc, Mutex},
    time::UNIX_EPOCH,
};

use serde_json::Value;
use tracing::warn;

use self::{
    shared_file::SharedFile,
    table::{Key, Table},
};
use crate::{
    observe::series,
    scheduler::{Account, CountedBy, Tokens},
    server::Server,
    util::lock,
};

/// Its methods may block, so call them on a helper thread.
pub(crate) struct TenantTotals {
    server: Arc<Server>,
    file: Mutex<SharedFile>,
    /// By their addresses. They stay for as long as a request may add to them, even if their tenant has left the file.
    accounts: Mutex<HashMap<usize, Followed>>,
}

struct Followed {
    tenant: Arc<str>,
    account: Arc<Mutex<Account>>,
    /// What the table has of it.
    added: BTreeMap<Key, u64>,
}

fn key(name: &str, labels: &[(&str, &str)]) -> Key {
    let labels = labels
        .iter()
        .map(|&(name, value)| (name.into(), value.into()));
    (name.into(), labels.collect())
}

fn token_counts(tenant: &str, model: &str, source: CountedBy, tokens: Tokens) -> [(Key, u64); 3] {
    let name = match source {
        CountedBy::Worker => series::TENANT_TOKENS,
        CountedBy::Estimate => series::TENANT_ESTIMATED_TOKENS,
    };
    let labels = |kind| [("tenant", tenant), ("model", model), ("kind", kind)];
    tokens
        .by_kind()
        .map(|(kind, count)| (key(name, &labels(kind)), count))
}

impl Followed {
    fn counts(&self) -> BTreeMap<Key, u64> {
        let (tenant, account) = (&*self.tenant, lock(&self.account).clone());
        let tokens = account
            .tokens
            .iter()
            .flat_map(|(model, source, tokens)| token_counts(tenant, model, source, tokens));
        let requests = account.outcomes.iter().map(|(outcome, &count)| {
            (
                key(
                    series::TENANT_REQUESTS,
                    &[("tenant", tenant), ("outcome", outcome)],
                ),
                count,
            )
        });
        tokens.chain(requests).collect()
    }
}

impl TenantTotals {
    /// Returns `None` if no flag needs tenants.
    pub fn new(server: &Arc<Server>) -> io::Result<Option<Arc<Self>>> {
        let new = |_| {
            let (server, file) = (server.clone(), SharedFile::new()?.into());
            Ok(Arc::new(Self {
                server,
                file,
                accounts: Mutex::default(),
            }))
        };
        server
            .shared
            .scheduler
            .tenants
            .as_ref()
            .map(new)
            .transpose()
    }

    /// For a successor.
    pub fn file(&self) -> Arc<File> {
        lock(&self.file).0.clone()
    }

    /// Call these before anything is counted.
    pub fn inherit(&self, descriptor: OwnedFd) {
        *lock(&self.file) = descriptor.into();
    }

    pub fn restore(&self, saved: Value) -> io::Result<()> {
        let saved = serde_json::from_value(saved)?;
        lock(&self.file)
            .update(|table: &mut Table| *table = saved)
            .map(drop)
    }

    /// Adds this process's counts to the table, and returns that.
    pub fn share(&self) -> io::Result<Value> {
        Ok(serde_json::to_value(self.update(|_, _| {})?)?)
    }

    /// If the table cannot be read, the series are left out rather than shown too low.
    pub(super) fn record(&self, scraper: Option<IpAddr>) {
        match self.update(|table, now| table.note_reading(scraper, now)) {
            Ok(table) => table.record(scraper.is_some()),
            Err(error) => warn!("this scrape lacks the tenants' counters: {error}"),
        }
    }

    fn update(&self, then: impl FnOnce(&mut Table, u64)) -> io::Result<Table> {
        let (mut accounts, mut zeros) = (lock(&self.accounts), Vec::new());
        let snapshot = self.server.fleet.snapshot().clone();
        let models: BTreeSet<_> = snapshot
            .views()
            .iter()
            .filter_map(|view| view.info.model.as_deref())
            .collect();
        if let Some(tenants) = &self.server.shared.scheduler.tenants {
            for (tenant, account) in tenants.take_new_accounts() {
                accounts.insert(
                    Arc::as_ptr(&account).addr(),
                    Followed {
                        tenant,
                        account,
                        added: BTreeMap::new(),
                    },
                );
            }
            for tenant in tenants
                .current()
                .all()
                .filter(|_| self.server.config().tenancy.counts_tokens())
            {
                let usable = models.iter().filter(|model| tenant.may_use(Some(model)));
                zeros.extend(usable.flat_map(|model| {
                    token_counts(&tenant.name, model, CountedBy::Worker, Tokens::default())
                }));
            }
        }
        // Whether an account can still change must be known before it is read.
        let read = |(&address, followed): (&usize, &Followed)| {
            (
                address,
                Arc::strong_count(&followed.account) == 1,
                followed.counts(),
            )
        };
        let readings: Vec<_> = accounts.iter().map(read).collect();
        let table = lock(&self.file).update(|table: &mut Table| {
            let now = UNIX_EPOCH.elapsed().unwrap_or_default().as_secs();
            zeros
                .into_iter()
                .for_each(|(key, _)| table.add(key, 0, now));
            for (address, _, counts) in &readings {
                for (key, count) in counts {
                    table.add(
                        key.clone(),
                        count - accounts[address].added.get(key).unwrap_or(&0),
                        now,
                    );
                }
            }
            then(table, now);
        })?;
        for (address, is_final, counts) in readings {
            if is_final {
                accounts.remove(&address);
            } else if let Some(followed) = accounts.get_mut(&address) {
                followed.added = counts;
            }
        }
        Ok(table)
    }
}
