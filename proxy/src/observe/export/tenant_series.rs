//! Renders the Prometheus series of each tenant. They disappear when the tenant leaves the file.

use std::sync::Arc;

use metrics::{Label, counter, gauge};
use tokio::task::{JoinError, spawn_blocking};

use crate::{
    observe::series,
    request,
    scheduler::{CountedBy, Tenant},
};

/// Renders on a helper thread, because many tenants with many models take milliseconds.
pub(super) async fn render(shared: &Arc<request::Shared>) -> Result<String, JoinError> {
    let Some(directory) = &shared.scheduler.tenants else {
        return Ok(String::new());
    };
    let (tenants, shared) = (directory.current().clone(), shared.clone());
    spawn_blocking(move || {
        let queues = (shared.scheduler.max_backlog).map(|_| shared.scheduler.queue.by_tenant());
        series::render_once(|| {
            for tenant in tenants.all() {
                let queued = queues
                    .as_ref()
                    .map(|queues| queues.get(&tenant.hash).map_or(0, |&(count, _)| count));
                record(tenant, queued);
            }
        })
    })
    .await
}

fn record(tenant: &Tenant, queued: Option<u32>) {
    let (account, name) = (tenant.account(), Label::new("tenant", tenant.name.clone()));
    gauge!(series::TENANT_OPEN, vec![name.clone()]).set(account.requests);
    if let Some(queued) = queued {
        gauge!(series::TENANT_QUEUED, vec![name.clone()]).set(queued);
    }
    for (&outcome, &count) in &account.outcomes {
        counter!(
            series::TENANT_REQUESTS,
            vec![name.clone(), Label::new("outcome", outcome)]
        )
        .absolute(count);
    }
    for (model, source, tokens) in account.tokens.iter() {
        let series = match source {
            CountedBy::Worker => series::TENANT_TOKENS,
            CountedBy::Estimate => series::TENANT_ESTIMATED_TOKENS,
        };
        for (kind, count) in tokens.by_kind() {
            let labels = vec![
                name.clone(),
                Label::new("model", model.to_owned()),
                Label::new("kind", kind),
            ];
            counter!(series, labels).absolute(count);
        }
    }
}
