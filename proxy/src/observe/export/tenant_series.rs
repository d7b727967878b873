//! Records the gauges of each tenant. They disappear when the tenant leaves the file.

use metrics::{Label, gauge};

use crate::{
    observe::series,
    scheduler::{Scheduler, Tenant},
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
}
