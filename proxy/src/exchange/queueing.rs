//! Has a request wait in the queue, for `--max-prefill-backlog-tokens`.

use crate::{
    error::Error,
    observe::Awaiting,
    request::{RequestRecord, ShardContext},
    routing::planner::{History, PlanRequest, Suited},
    scheduler::Place,
};

/// Returns once a slot has room for the request. If it had to wait, it must be placed before the
/// ticket is dropped.
pub(crate) async fn wait_for_room(
    context: &ShardContext,
    record: &RequestRecord,
    wanted: &PlanRequest<'_>,
    history: &mut History,
) -> Result<Option<Box<Place>>, Error> {
    let ShardContext { fleet, shared, .. } = context;
    let limit = context.config.routing.max_prefill_backlog_tokens;
    let suited = Suited::of(&shared.planner, wanted, &fleet.snapshot());
    let (Some(queue), Some(limit), Some(tenant), Some(suited)) =
        (&shared.queue, limit, &record.tenant, suited)
    else {
        return Ok(None);
    };
    history.queued_for_group = suited.group;
    let (pool, limit) = (suited.pool(&fleet.snapshot()), limit.into());
    let room = || suited.with_room(&fleet.snapshot(), limit);
    if queue.is_idle(pool) && room() > 0 {
        return Ok(None);
    }
    let _waiting = context
        .metrics
        .waiting
        .enter(Awaiting::Turn, record.arrived);
    let homes =
        (shared.planner.router).homes_of(suited.slots(&fleet.snapshot()), &wanted.placement);
    let suits_room = move || homes.is_empty() || homes.iter().any(|load| load.backlog() < limit);
    // A list of prompts was checked as a whole, and must not fail half-way for its own parts.
    let ticket = queue.enter(pool, tenant, !record.is_part, suits_room)?;
    ticket.until_turn(room).await?;
    Ok(Some(ticket))
}
