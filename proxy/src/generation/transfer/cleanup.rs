//! Frees the KV blocks that a broken or abandoned transfer leaves on its workers.
//!
//! vLLM has no HTTP call for this, and simply closing both legs is what leaks the blocks. So the
//! steps depend on how far each leg came. `docs/internals/clean-up.md` lists them case by case.

use std::{rc::Rc, time::Duration};

use futures_util::future::join;
use tokio::{
    sync::Semaphore,
    time::{Instant, sleep, timeout, timeout_at},
};

use super::{
    Transfer,
    leg_state::{Decode, Prefill},
    notify::{self, count_cleanup},
};
use crate::{
    body::Output,
    connector::{Delivery, NotifyMessage, Order},
    error::LegError,
    fleet::{Cost, Slot, health::notify_ports},
    generation::LegSender,
    request::{Input, Request, ShardContext},
    upstream::{Connection, Reuse, connect::spare_sockets},
};

const ONE_TOKEN_LEG: &str = "one_token_leg";
const PREFILL_LEG: &str = "prefill_leg";
/// How long a worker's API server may take to tell its engine that a leg has come or was closed. A
/// leg that is closed sooner may vanish without the engine ever telling its peer.
const ENGINE_DELAY: Duration = Duration::from_secs(1);

/// How long prefill may take to answer once decode has its KV. It answers between two batches.
const ANSWER_AFTER_TRANSFER: Duration = Duration::from_secs(5);
/// No clean-up is ever dropped. With this many pending, new transfers are refused instead.
pub(crate) const MAX_PENDING: usize = 16_384;

/// Bounds the tasks of [`fail_write_after_hold`].
static LATE_MESSAGES: Semaphore = Semaphore::const_new(MAX_PENDING);

pub(crate) fn is_needed(transfer: &Transfer) -> bool {
    if transfer.delivery == Delivery::Rendezvous {
        // Closing the legs is enough. After a good transfer, prefill's answer is worth waiting for.
        return matches!(
            (&transfer.prefill, &transfer.decode),
            (Prefill::Running(_), Decode::Loaded)
        );
    }
    !matches!(
        (&transfer.prefill, &transfer.decode),
        (Prefill::Unsent | Prefill::Refused, Decode::Unsent)
            | (Prefill::Holding { .. }, Decode::Loaded)
    )
}

pub(crate) fn start(request: &Request, transfer: Transfer, input: Rc<Input>) {
    let shared = &request.context.shared;
    let held = (request.share_permit(), shared.cleanups.token());
    shared.work.spawn_local(async move {
        free_blocks(transfer, input).await;
        drop(held);
    });
}

async fn free_blocks(mut transfer: Transfer, input: Rc<Input>) {
    close_legs(&mut transfer).await;
    transfer.note_release_ports();
    if let Some(deadline) = transfer.unclaimed_until() {
        fetch_with_one_token(&mut transfer, &input, deadline).await;
    }
    match transfer.delivery {
        Delivery::MoriioRead | Delivery::MoriioWrite => {
            // The waits that follow can be long, and do not need the prompt.
            drop(input);
            join(transfer.settle_read(), free_prefill(&transfer)).await;
            free_decode(&transfer).await;
        }
        Delivery::NixlPush | Delivery::Mooncake => prefill_again(&mut transfer, &input).await,
        Delivery::AfterAnswer | Delivery::Rendezvous => {}
    }
}

/// Gives each open leg the time that it needs, and then closes it.
async fn close_legs(transfer: &mut Transfer) {
    let (prefill, decode) = (&mut transfer.prefill, &mut transfer.decode);
    // Only prefill's write frees a concurrent decode leg's blocks. A serial prefill that is closed just
    // as it finishes keeps its own blocks for its hold, which with Mooncake is eight minutes.
    let patience = if transfer.delivery == Delivery::Rendezvous {
        ANSWER_AFTER_TRANSFER
    } else if transfer.order == Order::Concurrent || transfer.delivery == Delivery::Mooncake {
        transfer.context.config.deadlines.request
    } else {
        ENGINE_DELAY
    };
    let close_prefill = async {
        let deadline = transfer.limit.at.min(Instant::now() + patience);
        if matches!(prefill, Prefill::Running(_))
            && timeout_at(deadline, prefill.end()).await.is_err()
        {
            *prefill = Prefill::Unknown;
        }
    };
    let close_decode = async {
        if let Decode::Running { sent, .. } = *decode
            && timeout_at(sent + ENGINE_DELAY, decode.end()).await.is_err()
        {
            *decode = Decode::Abandoned;
        }
    };
    join(close_prefill, close_decode).await;
}

/// Has a decode worker take prefill's blocks and generate one token. The leg carries the real
/// prompt, because decode caches the KV under whatever prompt it is given.
async fn fetch_with_one_token(transfer: &mut Transfer, input: &Input, deadline: Instant) {
    let context = transfer.context.clone();
    for decode in decode_candidates(transfer, input) {
        let Some(connection) = connect(&context, &decode, deadline).await else {
            continue;
        };
        if transfer.is_too_late_to_read() || transfer.would_end_decode() {
            break;
        }
        let load = decode.reserve(Cost::default());
        // The mark in a response's id stays as it was, because NIXL push pairs the legs by that id.
        transfer.pair.decode = decode;
        let sender = LegSender::for_cleanup(&context, input);
        transfer.send_decode(sender, connection, load, Output::OneToken);
        if timeout_at(deadline, transfer.decode.end()).await.is_err() {
            (transfer.decode, transfer.timed_out) = (Decode::Abandoned, true);
        }
        break;
    }
    count(ONE_TOKEN_LEG, matches!(transfer.decode, Decode::Loaded));
}

async fn connect(context: &ShardContext, slot: &Slot, deadline: Instant) -> Option<Connection> {
    let connect = async || context.upstream.connect(slot.worker(), Reuse::Never).await;
    let connect = spare_sockets::persist(deadline, connect, LegError::lacks_socket);
    timeout_at(deadline, connect).await.ok()?.ok()
}

/// The planned decode slot and then one other, unless prefill sends only to the one that it was told.
fn decode_candidates(transfer: &Transfer, input: &Input) -> Vec<Slot> {
    let planned = &transfer.pair.decode;
    let is_bound =
        transfer.delivery == Delivery::MoriioWrite || planned.worker().spec.p2p_address.is_some();
    let snapshot = transfer.context.fleet.snapshot();
    let eligible = snapshot.eligible_for(input.model().as_deref());
    let partners = eligible
        .partners_of(&transfer.pair.prefill)
        .filter(|_| !is_bound);
    let mut slots = partners.into_iter().flat_map(|partners| &partners.slots);
    let other = slots.find(|slot| {
        ![planned, &transfer.pair.prefill]
            .iter()
            .any(|own| own.worker().id == slot.worker().id)
    });
    [planned].into_iter().chain(other).cloned().collect()
}

/// Sends MoRI-IO's `release`, if decode will not.
async fn free_prefill(transfer: &Transfer) {
    if transfer.prefilled_at().is_none() {
        return;
    }
    match transfer.decode {
        // An engine that has the leg releases prefill itself, and must not read released blocks.
        Decode::Running { .. } | Decode::Loaded | Decode::Abandoned => return,
        Decode::Lost => sleep(ENGINE_DELAY).await,
        // Decode releases prefill after only some of its refusals. So a second leg could read freed
        // blocks, while a second `release` does no harm.
        Decode::Unsent | Decode::Refused => {}
    }
    notify::send(&transfer.context, &transfer.pair, NotifyMessage::Release).await;
}

/// Sends MoRI-IO's `write_failed`, if decode may be waiting for a write that will never come.
async fn free_decode(transfer: &Transfer) {
    let (context, message) = (&transfer.context, NotifyMessage::WriteFailed);
    let may_still_write = match (&transfer.prefill, &transfer.decode) {
        _ if transfer.delivery == Delivery::MoriioRead => return,
        (_, Decode::Unsent | Decode::Loaded | Decode::Refused) => return,
        (Prefill::Unsent | Prefill::Refused, _) => false,
        (Prefill::Holding { .. }, Decode::Abandoned)
            if !transfer.timed_out && transfer.is_prefill_alive().await =>
        {
            if transfer.pair.decode.view.notifiable {
                fail_write_after_hold(transfer);
            }
            return;
        }
        _ => true,
    };
    if !transfer.pair.decode.view.notifiable {
        return count_cleanup(message.name(), "skipped", 1);
    }
    // If decode freed the blocks now, prefill's write could land in them after their reuse.
    if may_still_write {
        sleep(context.config.deadlines.kv_hold).await;
    }
    notify::send(context, &transfer.pair, message).await;
}

/// A prefill worker that has answered nearly always writes, and so frees decode's blocks. In case it
/// cannot, decode is told after the hold, which does no harm if the KV has arrived. Every client
/// that leaves early leads here, so this wait holds no permit. A drain does wait for it.
fn fail_write_after_hold(transfer: &Transfer) {
    let (context, pair) = (transfer.context.clone(), transfer.pair.clone());
    let Ok(permit) = LATE_MESSAGES.try_acquire() else {
        return count_cleanup(NotifyMessage::WriteFailed.name(), "skipped", 1);
    };
    transfer.context.shared.work.spawn_local(async move {
        sleep(context.config.deadlines.kv_hold).await;
        // A worker that has left has no blocks, and its ports may be another's by now.
        let (fleet, decode) = (&context.fleet, pair.decode.worker());
        if notify_ports::can_notify(fleet, decode)
            || notify_ports::is_being_readmitted(fleet, decode)
        {
            notify::send(&context, &pair, NotifyMessage::WriteFailed).await;
        }
        drop(permit);
    });
}

/// NIXL push and Mooncake have no message for a decode leg whose prefill never ran. Decode frees
/// those blocks once they are filled, so prefill is sent its leg again.
async fn prefill_again(transfer: &mut Transfer, input: &Input) {
    let context = transfer.context.clone();
    let hold = context.config.deadlines.kv_hold;
    match (&transfer.prefill, &transfer.decode, transfer.delivery) {
        (Prefill::Refused, Decode::Lost | Decode::Abandoned, _) => {}
        // Mooncake gives up by itself in time, and must not see one transfer twice.
        (Prefill::Unknown, Decode::Lost | Decode::Abandoned, Delivery::NixlPush) => {
            sleep(hold).await;
        }
        _ => return,
    }
    // If prefill has been down, it is another engine now, and this request may be why it died.
    let prefill = transfer.pair.prefill.clone();
    if let Some(connection) = connect(&context, &prefill, Instant::now() + hold).await
        && transfer.is_prefill_alive().await
    {
        let sender = LegSender::for_cleanup(&context, input);
        transfer.send_prefill(sender, connection, prefill.reserve(Cost::default()));
        let _ = timeout(hold, transfer.prefill.end()).await;
    }
    count(PREFILL_LEG, transfer.prefilled_at().is_some());
}

fn count(action: &'static str, has_worked: bool) {
    count_cleanup(action, if has_worked { "ok" } else { "failed" }, 1);
}

/// Prometheus sees no increase in a series that first appears at 1, so no alert would fire for it.
pub(crate) fn export_cleanup_zeros() {
    let messages = [NotifyMessage::Release, NotifyMessage::WriteFailed].map(NotifyMessage::name);
    for action in [ONE_TOKEN_LEG, PREFILL_LEG].into_iter().chain(messages) {
        count_cleanup(action, "ok", 0);
        count_cleanup(action, "failed", 0);
    }
    for action in messages {
        count_cleanup(action, "skipped", 0);
    }
}
