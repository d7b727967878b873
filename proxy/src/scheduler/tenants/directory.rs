//! Holds the tenants that are in force, and finds them by key or by name.

use std::{
    collections::{BTreeMap, HashMap},
    fs,
    path::{Path, PathBuf},
    sync::{Arc, Mutex},
    time::Duration,
};

use anyhow::{Context, Result};
use arc_swap::{ArcSwap, Guard};
use tokio::sync::Notify;

use super::{
    file::{self, KeyHash, TenantSettings},
    siblings::SiblingUse,
    tenant::Standing,
};
use crate::{
    config::Config,
    scheduler::{Account, PeerRequests, Tenant, TenantReport},
    util::{lock, sha256},
};

/// The tenant of callers that have the client key or the admin key, or that need none.
const DEFAULT: &str = "default";

pub(crate) struct Tenants {
    file: Option<PathBuf>,
    directory: ArcSwap<Directory>,
    /// Notified when [`Self::report`] has changes.
    pub changed: Arc<Notify>,
    pub siblings: SiblingUse,
    /// Those that nobody has asked for yet, with their tenants' names.
    new_accounts: Mutex<Vec<NamedAccount>>,
}

type NamedAccount = (Arc<str>, Arc<Mutex<Account>>);

/// One version of the tenants file.
pub(crate) struct Directory {
    pub default: Arc<Tenant>,
    /// Without a file, no caller needs a tenant's key.
    pub is_from_file: bool,
    by_name: BTreeMap<Arc<str>, Arc<Tenant>>,
    by_hash: HashMap<u64, Arc<Tenant>>,
    /// A look-up goes by the key's hash, so its time says nothing about any key.
    by_key: HashMap<KeyHash, Arc<Tenant>>,
}

fn named_account(tenant: &Tenant) -> NamedAccount {
    (tenant.name.clone(), tenant.account.clone())
}

impl Tenants {
    /// Returns `None` if no flag needs tenants.
    pub fn read(config: &Config) -> Result<Option<Self>> {
        let (flags, changed) = (&config.tenancy, Arc::default());
        if !flags.counts_tokens() && config.routing.max_prefill_backlog_tokens.is_none() {
            return Ok(None);
        }
        let directory = Directory::read(flags.tenants_file.as_deref(), None, &changed)?;
        Ok(Some(Self {
            file: flags.tenants_file.clone(),
            siblings: SiblingUse::default(),
            new_accounts: directory
                .all()
                .map(named_account)
                .collect::<Vec<_>>()
                .into(),
            directory: ArcSwap::from_pointee(directory),
            changed,
        }))
    }

    /// Changes nothing unless the whole file is right. Open requests keep their old settings.
    pub fn reload(&self) -> Result<()> {
        let fresh = Directory::read(self.file.as_deref(), Some(&self.current()), &self.changed)?;
        let old = self.current();
        let new = fresh
            .all()
            .filter(|tenant| old.named(&tenant.name).is_none());
        lock(&self.new_accounts).extend(new.map(named_account));
        self.directory.store(fresh.into());
        Ok(())
    }

    pub fn take_new_accounts(&self) -> Vec<NamedAccount> {
        std::mem::take(&mut lock(&self.new_accounts))
    }

    pub fn totals(&self) -> Vec<TenantReport> {
        self.current().all().filter_map(Tenant::totals).collect()
    }

    /// Do not hold the result across an `await`.
    pub fn current(&self) -> Guard<Arc<Directory>> {
        self.directory.load()
    }

    pub fn report(&self, only_changes: bool) -> Vec<TenantReport> {
        self.current()
            .all()
            .filter_map(|tenant| tenant.report(only_changes))
            .collect()
    }

    /// Applies a peer's report, unless it is about a tenant that this daemon does not know.
    pub fn hear(&self, report: TenantReport, known: Option<i64>) -> Option<PeerRequests> {
        let directory = self.current();
        Some(directory.by_hash.get(&report.tenant)?.hear(report, known))
    }
}

impl Directory {
    fn read(file: Option<&Path>, previous: Option<&Self>, changed: &Arc<Notify>) -> Result<Self> {
        let read = |path| anyhow::Ok(file::parse(&fs::read_to_string(path)?)?);
        let entries = match file {
            Some(path) => {
                read(path).with_context(|| format!("--tenants-file {}", path.display()))?
            }
            None => Vec::new(),
        };
        // Each priority, with the shortest gap that any of its tenants is promised.
        let mut priorities = BTreeMap::<_, Option<Duration>>::new();
        for settings in entries.iter().map(|entry| &entry.settings) {
            let gap = priorities.entry(settings.priority).or_default();
            *gap = gap.iter().copied().chain(settings.itl_target()).min();
        }
        let weights: f64 = entries.iter().map(|entry| entry.settings.weight()).sum();
        let tenant = |name: &str, settings: TenantSettings| {
            let (own, higher) = (
                settings.priority,
                priorities
                    .keys()
                    .filter(|&&other| other > settings.priority)
                    .count(),
            );
            let standing = Standing {
                higher_priorities: higher as u32,
                outranks_others: higher == 0 && priorities.range(..own).next().is_some(),
                strictest_gap: priorities.range(own..).filter_map(|(_, gap)| *gap).min(),
                share: settings.weight() / weights.max(settings.weight()),
            };
            let previous = previous.and_then(|old| old.named(name)).map(Arc::as_ref);
            Arc::new(Tenant::new(name, settings, standing, previous, changed))
        };
        let (mut by_name, mut by_key) = (BTreeMap::new(), HashMap::new());
        for entry in entries {
            let tenant = tenant(&entry.name, entry.settings);
            by_key.extend(entry.keys.into_iter().map(|key| (key, tenant.clone())));
            by_name.insert(tenant.name.clone(), tenant);
        }
        let default = by_name.entry(DEFAULT.into());
        let default = default
            .or_insert_with(|| tenant(DEFAULT, Default::default()))
            .clone();
        let by_hash = by_name.values().map(|tenant| (tenant.hash, tenant.clone()));
        Ok(Self {
            default,
            is_from_file: file.is_some(),
            by_hash: by_hash.collect(),
            by_name,
            by_key,
        })
    }

    pub fn with_key(&self, key: &[u8]) -> Option<&Arc<Tenant>> {
        self.by_key.get(&sha256(key))
    }

    pub fn named(&self, name: &str) -> Option<&Arc<Tenant>> {
        self.by_name.get(name)
    }

    /// In the order of their names.
    pub fn all(&self) -> impl Iterator<Item = &Tenant> {
        self.by_name.values().map(|tenant| &**tenant)
    }
}
