//! What the other processes of a takeover have reported about tenants. Their hints would say the same again.

use std::{collections::HashMap, sync::Mutex};

use super::{PeerRequests, TenantReport, Tenants};
use crate::util::lock;

/// By the tenant: its last total, and its open requests.
type ProcessUse = HashMap<u64, (i64, PeerRequests)>;

/// By the process.
#[derive(Default)]
pub(crate) struct SiblingUse(Mutex<HashMap<u64, ProcessUse>>);

impl SiblingUse {
    pub fn has_heard(&self, process: u64) -> bool {
        lock(&self.0).contains_key(&process)
    }

    pub fn forget(&self, process: u64) {
        lock(&self.0).remove(&process);
    }

    pub fn hear(&self, process: u64, reports: Vec<TenantReport>, tenants: &Tenants) {
        let mut processes = lock(&self.0);
        let mut old = processes.remove(&process).unwrap_or_default();
        let hear = |report: TenantReport| {
            // The old count goes first, so that its requests are never counted twice.
            let known = old.remove(&report.tenant).map(|(total, _)| total);
            Some((
                report.tenant,
                (report.totals?.spent, tenants.hear(report, known)?),
            ))
        };
        processes.insert(process, reports.into_iter().filter_map(hear).collect());
    }
}
