//! Frees the KV blocks that a broken or abandoned hand-off leaves on its workers.
//!
//! There is no HTTP call for this, and closing both legs is what leaks. `docs/failures.md` lists
//! what is done in each case.

use std::{
    rc::Rc,
    sync::atomic::{AtomicUsize, Ordering::Relaxed},
    time::Duration,
};

use futures_util::future::{join, join_all};
use tokio::{
    sync::Semaphore,
    task::spawn_local,
    time::{Instant, sleep, sleep_until, timeout, timeout_at},
};
use tracing::{debug, warn};

use super::{
    Handoff,
    job::Generation,
    legs::{Decode, Legs, Prefill},
};
use crate::{
    body::Output,
    connector::{Delivery, NotifyMessage, Order, Pair},
    fleet::{Cost, Slot},
    telemetry::series,
    upstream::{Reuse, notify},
};

const ONE_TOKEN_LEG: &str = "one_token_leg";
const PREFILL_LEG: &str = "prefill_leg";
/// Time for a worker's API server to pass a new leg, or the news that one was closed, to its
/// engine. A leg that is closed sooner may vanish without the engine ever telling its peer.
const SETTLE: Duration = Duration::from_secs(1);

/// No clean-up is ever dropped. Past this many, new hand-offs are refused instead.
const MAX_PENDING: usize = 16_384;

/// Bounds [`keep_watch`].
static WATCHES: Semaphore = Semaphore::const_new(MAX_PENDING);

/// The process's clean-ups that have not finished.
#[derive(Default)]
pub(crate) struct Backlog(AtomicUsize);

impl Backlog {
    pub fn len(&self) -> usize {
        self.0.load(Relaxed)
    }

    pub(super) fn is_full(&self) -> bool {
        self.len() >= MAX_PENDING
    }
}

pub(super) fn start(legs: Legs, job: &Rc<Generation>) {
    if let (Prefill::Unsent | Prefill::Refused, Decode::Unsent)
    | (Prefill::Holding { .. }, Decode::Loaded) = (&legs.prefill, &legs.decode)
    {
        return;
    }
    let shared = legs.handoff.shared.clone();
    shared.backlog.0.fetch_add(1, Relaxed);
    let job = job.clone();
    shared.work.clone().spawn_local(async move {
        settle(legs, job).await;
        shared.backlog.0.fetch_sub(1, Relaxed);
    });
}

async fn settle(mut legs: Legs, job: Rc<Generation>) {
    close_legs(&mut legs, job.limit.at).await;
    if let (Prefill::Holding { since, .. }, Decode::Unsent) = (&legs.prefill, &legs.decode) {
        // Read any later, the blocks may be another prompt's, and decode would cache them as this one's.
        let deadline = *since + legs.handoff.config.deadlines.kv_hold.mul_f64(0.9);
        fetch_with_one_token(&mut legs, &job, deadline).await;
    }
    match legs.delivery {
        Delivery::MoriioRead | Delivery::MoriioWrite => {
            // The prompt is not needed for the waits that follow.
            drop(job);
            free_prefill(&legs).await;
            free_decode(&legs).await;
        }
        Delivery::NixlPush | Delivery::Mooncake => prefill_again(&mut legs, &job).await,
        Delivery::Fetched => {}
    }
}

/// Gives each running leg the time that it needs, and closes it.
async fn close_legs(legs: &mut Legs, deadline: Instant) {
    let (prefill, decode) = (&mut legs.prefill, &mut legs.decode);
    let now = Instant::now();
    // Only prefill's write can settle a concurrent decode leg. A serial prefill is not worth GPU
    // time, but one that is closed just as it finishes would keep its blocks.
    let prefill_deadline = match legs.order {
        Order::Concurrent => deadline.min(now + legs.handoff.config.deadlines.request),
        Order::Serial => deadline.min(now + SETTLE),
    };
    let close_prefill = async {
        if prefill.is_running() && timeout_at(prefill_deadline, prefill.end()).await.is_err() {
            *prefill = Prefill::Unknown;
        }
    };
    let close_decode = async {
        if let Decode::Running { sent, .. } = *decode
            && timeout_at(sent + SETTLE, decode.end()).await.is_err()
        {
            *decode = Decode::Abandoned;
        }
    };
    join(close_prefill, close_decode).await;
}

/// Has decode take the blocks for one token. The prompt is the real one, as decode caches the KV
/// under whatever prompt it is given.
async fn fetch_with_one_token(legs: &mut Legs, job: &Generation, deadline: Instant) {
    let handoff = legs.handoff.clone();
    for decode in decode_candidates(legs, job) {
        let connect = timeout_at(
            deadline,
            handoff.upstream.connect(decode.worker(), Reuse::Never),
        );
        let Ok(Ok(connection)) = connect.await else {
            continue;
        };
        let load = decode.reserve(Cost::default());
        legs.pair.decode = decode;
        legs.send_decode(connection, load, job, Output::OneToken);
        if timeout_at(deadline, legs.decode.end()).await.is_err() {
            (legs.decode, legs.timed_out) = (Decode::Abandoned, true);
        }
        break;
    }
    count(
        ONE_TOKEN_LEG,
        if matches!(legs.decode, Decode::Loaded) {
            "ok"
        } else {
            "failed"
        },
    );
}

/// Any partner can take the blocks, unless prefill sends them to the worker that it was told of.
fn decode_candidates(legs: &Legs, job: &Generation) -> Vec<Slot> {
    let named = &legs.pair.decode;
    let is_bound =
        legs.delivery == Delivery::MoriioWrite || named.worker().spec.p2p_address.is_some();
    let snapshot = legs.handoff.fleet.snapshot();
    let partners = snapshot
        .eligible_for(job.body.model().as_deref())
        .partners_of(&legs.pair.prefill)
        .filter(|_| !is_bound);
    let other = partners.and_then(|set| {
        set.slots
            .iter()
            .find(|slot| slot.worker().id != named.worker().id)
    });
    [named].into_iter().chain(other).cloned().collect()
}

async fn free_prefill(legs: &Legs) {
    if !matches!(legs.prefill, Prefill::Holding { .. }) {
        return;
    }
    match legs.decode {
        // An engine that has the leg releases prefill itself, and must not read released blocks.
        Decode::Running { .. } | Decode::Loaded | Decode::Abandoned => return,
        Decode::Lost => sleep(SETTLE).await,
        // Decode releases prefill for some refusals only. Another leg could read freed blocks.
        Decode::Unsent | Decode::Refused => {}
    }
    send_notice(&legs.handoff, &legs.pair, NotifyMessage::Release).await;
}

async fn free_decode(legs: &Legs) {
    let is_certain = match (&legs.prefill, &legs.decode) {
        _ if legs.delivery == Delivery::MoriioRead => return,
        (_, Decode::Unsent | Decode::Loaded | Decode::Refused) => return,
        (Prefill::Unsent | Prefill::Refused, _) => true,
        (Prefill::Holding { .. }, Decode::Abandoned)
            if !legs.timed_out && prefill_lives(legs).await =>
        {
            return keep_watch(legs);
        }
        _ => false,
    };
    if !legs.pair.decode.member.notifiable {
        return count(NotifyMessage::WriteFailed.name(), "skipped");
    }
    // Blocks that are freed while prefill can still write are written to after their reuse.
    if !is_certain {
        sleep(legs.handoff.config.deadlines.kv_hold).await;
    }
    send_notice(&legs.handoff, &legs.pair, NotifyMessage::WriteFailed).await;
}

/// A prefill worker that has answered will write or say that it cannot, unless it dies first. That
/// is too rare to hold up every drain for, so this is no part of the backlog.
fn keep_watch(legs: &Legs) {
    let (handoff, pair, began) = (legs.handoff.clone(), legs.pair.clone(), legs.began);
    if let Ok(seat) = WATCHES.try_acquire() {
        spawn_local(async move {
            // Time for it to die within its hold, and for the hold after that.
            let long_enough = handoff.config.deadlines.kv_hold * 3;
            let _ = timeout(long_enough, rescue_if_prefill_dies(&handoff, &pair, began)).await;
            drop(seat);
        });
    }
}

/// NIXL push and Mooncake have no message for a decode leg whose prefill never ran. It lets go of its
/// blocks once they are filled, so prefill is sent its leg again.
async fn prefill_again(legs: &mut Legs, job: &Generation) {
    let handoff = legs.handoff.clone();
    match (&legs.prefill, &legs.decode, legs.delivery) {
        (Prefill::Refused, Decode::Lost | Decode::Abandoned, _) => {}
        // Mooncake gives up by itself in time, and must not see one transfer twice.
        (Prefill::Unknown, Decode::Lost | Decode::Abandoned, Delivery::NixlPush) => {
            sleep(handoff.config.deadlines.kv_hold).await
        }
        _ => return,
    }
    // If prefill has been down, it is another engine now, and this request may be why.
    let Pair { prefill, .. } = legs.pair.clone();
    if prefill_lives(legs).await
        && let Ok(connection) = handoff
            .upstream
            .connect(prefill.worker(), Reuse::Never)
            .await
    {
        legs.send_prefill(connection, prefill.reserve(Cost::default()), job);
        let _ = timeout(handoff.config.deadlines.kv_hold, legs.prefill.end()).await;
    }
    count(
        PREFILL_LEG,
        if matches!(legs.prefill, Prefill::Holding { .. }) {
            "ok"
        } else {
            "failed"
        },
    );
}

async fn prefill_lives(legs: &Legs) -> bool {
    let worker = legs.pair.prefill.worker();
    legs.handoff
        .upstream
        .is_healthy(worker, &legs.handoff.config.health)
        .await
        && worker.last_outage() < Some(legs.began)
}

/// Decode waits without limit for the write of a prefill worker that died after answering. This
/// makes its leg fail, and does nothing to one whose KV has arrived.
pub(super) async fn rescue_if_prefill_dies(handoff: &Handoff, pair: &Pair, began: Instant) {
    let hold = handoff.config.deadlines.kv_hold;
    let died = loop {
        sleep(hold).await;
        if let Some(outage) = pair
            .prefill
            .worker()
            .last_outage()
            .filter(|&outage| outage > began)
        {
            break outage;
        }
    };
    sleep_until(died + hold).await;
    Box::pin(send_notice(handoff, pair, NotifyMessage::WriteFailed)).await;
}

async fn send_notice(handoff: &Handoff, pair: &Pair, notice: NotifyMessage) {
    let worker = notice.recipient(pair).worker();
    // Asked now, as the ports may have passed to another worker during a wait.
    let Some((host, ports)) = notice
        .destination(pair)
        .filter(|_| handoff.fleet.can_notify(worker))
    else {
        debug!(
            "request {}: {} cannot be sent to {}",
            pair.id,
            notice.name(),
            worker.name
        );
        return count(notice.name(), "skipped");
    };
    let message = notice.encode(pair);
    let ports = ports.filter_map(|port| u16::try_from(port).ok());
    let sends = ports.map(|port| notify::send(host, port, &message));
    match join_all(sends).await.into_iter().find_map(Result::err) {
        None => count(notice.name(), "ok"),
        Some(error) => {
            warn!(
                "request {}: cannot send {} to {}: {error}",
                pair.id,
                notice.name(),
                worker.name
            );
            count(notice.name(), "failed");
        }
    }
}

/// Prometheus sees no increase in a series that first appears at 1, so no alert would fire for it.
pub(super) fn export_zeros() {
    let notices = [NotifyMessage::Release, NotifyMessage::WriteFailed].map(NotifyMessage::name);
    let failed = [ONE_TOKEN_LEG, PREFILL_LEG]
        .into_iter()
        .chain(notices)
        .map(|action| (action, "failed"));
    for (action, result) in failed.chain(notices.map(|action| (action, "skipped"))) {
        metrics::counter!(series::CLEANUPS, "action" => action, "result" => result).increment(0);
    }
}

fn count(action: &'static str, result: &'static str) {
    metrics::counter!(series::CLEANUPS, "action" => action, "result" => result).increment(1);
}
