//! One attempt at a hand-off. This is the only two-leg flow.

use std::{future::pending, rc::Rc, sync::Arc};

use tokio::time::{Instant, sleep_until};

use super::{
    Handoff,
    answer::Answer,
    cleanup,
    job::{Generation, TimeLimit},
    legs::{Legs, PrefillEnd},
    retry::LegFailure,
};
use crate::{
    body::Output,
    connector::{Delivery, Order, Pair},
    error::{Deadline, Fault},
    fleet::{Reservation, Worker},
    upstream::Reuse,
};

pub(super) enum Handed {
    /// Decode's answer, or either worker's refusal.
    Answer(Answer),
    /// There is nothing to transfer, and decode must prefill for itself.
    Nothing,
}

/// However the attempt ends, even dropped with its client, what is left of it is cleaned up.
struct Attempt<'a> {
    legs: Option<Legs>,
    job: &'a Rc<Generation>,
}

impl Drop for Attempt<'_> {
    fn drop(&mut self) {
        if let Some(legs) = self.legs.take() {
            cleanup::start(legs, self.job);
        }
    }
}

pub(super) async fn attempt(
    handoff: &Rc<Handoff>,
    job: &Rc<Generation>,
    pair: &Pair,
    [prefill_load, decode_load]: [Reservation; 2],
    reuse: Reuse,
) -> Result<Handed, LegFailure> {
    let mut attempt = Attempt { legs: None, job };
    let legs = attempt
        .legs
        .insert(Legs::new(handoff.clone(), pair.clone()));
    let (prefill, decode) = (pair.prefill.worker(), pair.decode.worker());
    let connect = async |worker: &Arc<Worker>| {
        let connection = handoff.upstream.connect(worker, reuse).await;
        connection.map_err(|fault| LegFailure::on(worker, fault))
    };
    let mut decode_load = Some(decode_load);

    // A decode leg whose prefill never runs strands blocks, so it leaves only once prefill is
    // connected. A serial one connects when it is due, as workers close idle connections.
    let prefill_connection = connect(prefill).await?;
    let mut decode_connection = match legs.order {
        Order::Concurrent => Some(connect(decode).await?),
        // On a retry, finding that decode is unreachable must not use up the last prefill.
        Order::Serial if reuse == Reuse::Never => connect(decode).await.map(|_| None)?,
        Order::Serial => None,
    };
    legs.send_prefill(prefill_connection, prefill_load, job);

    let mut limit = job.limit;
    loop {
        if let Some(connection) = decode_connection.take()
            && let Some(load) = decode_load.take()
        {
            legs.send_decode(connection, load, job, Output::AsAsked);
        }
        let awaits_write = legs.delivery == Delivery::MoriioWrite && !legs.prefill.is_running();
        let began = legs.began;
        let rescue = async {
            if awaits_write {
                cleanup::rescue_if_prefill_dies(handoff, pair, began).await;
            }
            pending().await
        };
        tokio::select! {
            biased;
            end = legs.prefill.end() => match end {
                PrefillEnd::Holding => {
                    job.head.trail.steps.borrow_mut().prefilled = Some(Instant::now());
                    let is_same_engine = legs.confirm_engine();
                    if legs.order == Order::Serial {
                        limit = limit_after_prefill(legs, job);
                        let after_prefill = |failure| LegFailure { arrived: true, ..failure };
                        decode_connection = Some(connect(decode).await.map_err(after_prefill)?);
                    } else if !is_same_engine {
                        return Err(LegFailure::on(prefill, Fault::Restarted));
                    }
                }
                PrefillEnd::KeptNothing => return Ok(Handed::Nothing),
                PrefillEnd::Refused(answer) => return Ok(Handed::Answer(*answer)),
                PrefillEnd::Failed(fault) => return Err(LegFailure::on(prefill, fault)),
            },
            answer = legs.decode.end() => {
                return answer.map(Handed::Answer).map_err(|fault| LegFailure::on(decode, fault));
            }
            () = sleep_until(limit.at) => {
                legs.timed_out = true;
                let late = if legs.prefill.is_running() { prefill } else { decode };
                return Err(LegFailure::on(late, limit.fault()));
            }
            () = rescue => {}
        }
    }
}

/// A READ that decode schedules after prefill's hold has run out reads reused blocks, and answers
/// 200 with wrong text. Only a stream shows that it has not begun.
fn limit_after_prefill(legs: &Legs, job: &Generation) -> TimeLimit {
    let at = Instant::now() + legs.handoff.config.deadlines.kv_hold;
    match legs.delivery == Delivery::MoriioRead && job.streams && at < job.limit.at {
        true => TimeLimit {
            at,
            kind: Deadline::KvHold,
        },
        false => job.limit,
    }
}
