//! Keeps a MoRI-IO READ within prefill's hold, however long any process stalls.
//!
//! A READ that begins after the hold reads reused blocks. Decode then answers 200 with wrong text, and
//! keeps that KV in its prefix cache.

use std::{cell::Cell, convert::Infallible, rc::Rc, sync::Arc, time::Duration};

use tokio::{
    task::spawn_local,
    time::{Instant, sleep, timeout_at},
};

use crate::{
    error::{Deadline, Fault, LegError},
    fleet::{Slot, Worker},
    generation::Answer,
    observe::series,
    request::ShardContext,
};

/// Prefill's blocks are relied on only for this share of its hold. The rest is the time that decode
/// may take to notice a closed leg.
const USABLE_SHARE: f64 = 0.9;
const CHECKS_PER_HOLD: u32 = 20;
const PAUSE_AFTER_FAILURE: Duration = Duration::from_millis(250);

#[derive(Clone, Copy)]
pub(super) struct Hold {
    /// It began no earlier than this.
    pub began: Instant,
    pub length: Duration,
}

impl Hold {
    pub fn usable_until(self) -> Instant {
        self.began + self.length.mul_f64(USABLE_SHARE)
    }

    fn end(self) -> Instant {
        self.began + self.length
    }
}

/// Awaits prefill's answer, and also returns the earliest time at which its hold can have begun.
///
/// That is when the engine finished, which is long before we read the answer if this process or the
/// API server has stalled. So the time moves on only while the server shows that it has no answer yet.
pub(super) async fn await_answer<T>(
    context: &Rc<ShardContext>,
    prefill: &Slot,
    answer: impl Future<Output = T>,
) -> (T, Instant) {
    let earliest = Cell::new(Instant::now());
    let answer = tokio::select! {
        biased;
        answer = answer => answer,
        never = follow_silence(context, prefill, &earliest) => match never {},
    };
    (answer, earliest.get())
}

async fn follow_silence(
    context: &Rc<ShardContext>,
    prefill: &Slot,
    earliest: &Cell<Instant>,
) -> Infallible {
    let mut last_check = None;
    loop {
        sleep(prefill.view.hold / CHECKS_PER_HOLD).await;
        let asked = Instant::now();
        let is_responsive = {
            // In a task, the check is not cut off when the answer comes, and its connection is kept.
            let (context, worker) = (context.clone(), prefill.worker().clone());
            let check = spawn_local(async move { is_responsive(&context, &worker).await });
            check.await.unwrap_or(false)
        };
        // A server that wakes from a stall may answer a check before it sends what had piled up. So a
        // check counts only once the next one has passed too.
        let earlier = std::mem::replace(&mut last_check, is_responsive.then_some(asked));
        if let Some(earlier) = earlier.filter(|_| is_responsive) {
            earliest.set(earlier);
        }
    }
}

async fn is_responsive(context: &ShardContext, worker: &Arc<Worker>) -> bool {
    let checks = &context.config.health;
    let answer = context.upstream.check_health(worker, checks).await;
    answer
        .err()
        .is_none_or(|error| error.fault.is_prompt_answer())
}

/// A READ leg that has not shown in time that decode has begun on it.
#[derive(Clone)]
pub(super) struct UnconfirmedRead {
    hold: Hold,
    is_confirmed: Rc<Cell<bool>>,
}

impl UnconfirmedRead {
    pub fn new(hold: Hold) -> Self {
        Self {
            hold,
            is_confirmed: Rc::default(),
        }
    }

    /// Awaits the sign that decode has begun. `silence` is the deadline to name if none comes.
    pub async fn confirm(
        self,
        sign: impl Future<Output = Result<Answer, LegError>>,
        silence: Deadline,
    ) -> Result<Answer, LegError> {
        let in_time = timeout_at(self.hold.usable_until(), sign).await;
        let answer = in_time.map_err(|_| Fault::Late(silence))??;
        // After a stall of ours, an answer that is waiting may be from a late READ.
        if Instant::now() > self.hold.usable_until() {
            return Err(Fault::Late(Deadline::KvHoldUnconfirmed).into());
        }
        self.is_confirmed.set(true);
        Ok(answer)
    }

    /// Call this once the leg has ended. Unless decode certainly let go of it within the hold, its cache
    /// is given up. With `was_closed_by_us`, decode must show that it is there to notice.
    pub async fn settle(
        &self,
        context: &ShardContext,
        decode: &Arc<Worker>,
        was_closed_by_us: bool,
    ) {
        if self.is_confirmed.get() {
            return;
        }
        let noticed = async {
            while was_closed_by_us && !is_responsive(context, decode).await {
                sleep(PAUSE_AFTER_FAILURE).await;
            }
        };
        let _ = timeout_at(self.hold.end(), noticed).await;
        if Instant::now() >= self.hold.end() {
            let settings = &context.fleet.settings;
            settings.abandon_cache(decode, series::LATE_READ);
        }
        self.is_confirmed.set(true);
    }
}
