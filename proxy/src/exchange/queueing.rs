//! Has a request wait in the queue, for `--max-prefill-backlog-tokens`.

use super::{context::ShardContext, record::RequestRecord};
use crate::{
    error::Error,
    planner::{History, PlanRequest, Suited},
    queue::Ticket,
    telemetry::Awaiting,
};

/// Returns once a slot has room for the request. If it had to wait, it must be placed before the
/// ticket is dropped.
pub(super) async fn wait_for_room(
    context: &ShardContext,
    record: &RequestRecord,
    wanted: &PlanRequest<'_>,
    history: &mut History,
) -> Result<Option<Box<Ticket>>, Error> {
    let ShardContext { fleet, shared, .. } = context;
    let limit = context.config.routing.max_prefill_backlog_tokens;
    let suited = Suited::of(&shared.planner, wanted, &fleet.snapshot());
    let (Some(queue), Some(limit), Some(tenant), Some(suited)) =
        (&shared.queue, limit, &record.tenant, suited)
    else {
        return Ok(None);
    };
    history.queued_for_group = suited.group;
    let _waiting = context
        .metrics
        .waiting
        .enter(Awaiting::Turn, record.arrived);
    let pool = suited.pool(&fleet.snapshot());
    let room = || suited.with_room(&fleet.snapshot(), limit.into());
    // A list of prompts was checked as a whole, and must not fail half-way for its own parts.
    queue.wait(pool, tenant, !record.is_part, room).await
}
