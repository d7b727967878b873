//! Records the Prometheus series of each tenant. They disappear when the tenant leaves the file.

use metrics::{Label, counter, gauge};

use super::worker_series::with;
use crate::{
    observe::series,
    scheduler::{CountedBy, Scheduler, Tenant},
};

pub(super) fn record(scheduler: &Scheduler) {
    let Some(tenants) = &scheduler.tenants else {
        return;
    };
    let queues = scheduler.slots.may_queue().then(|| scheduler.by_tenant());
    let directory = tenants.current().clone();
    for tenant in directory.all() {
        let queued = queues
            .as_ref()
            .map(|queues| queues.get(&tenant.hash).map_or(0, |&(count, _)| count));
        record_tenant(tenant, queued);
    }
}

fn record_tenant(tenant: &Tenant, queued: Option<u32>) {
    let account = tenant.account();
    let labels = [Label::new("tenant", tenant.name.clone())];
    gauge!(series::TENANT_OPEN, labels.iter()).set(account.requests);
    if let Some(queued) = queued {
        gauge!(series::TENANT_QUEUED, labels.iter()).set(queued);
    }
    for (&outcome, &count) in &account.outcomes {
        counter!(series::TENANT_REQUESTS, with(&labels, "outcome", outcome)).absolute(count);
    }
    for (model, source, tokens) in account.tokens.iter() {
        let series = match source {
            CountedBy::Worker => series::TENANT_TOKENS,
            CountedBy::Estimate => series::TENANT_ESTIMATED_TOKENS,
        };
        let labels = with(&labels, "model", model.to_owned());
        for (kind, count) in tokens.by_kind() {
            counter!(series, with(&labels, "kind", kind)).absolute(count);
        }
    }
}
