//! One look at the requests that wait for a set of slots. It does no I/O, and is given the time.

use std::time::Duration;

use tokio::time::Instant;

use super::{
    job::{Job, Verdict},
    pass::Pass,
    prefill_room::look_interval,
};
use crate::{
    config::Routing,
    fleet::Snapshot,
    routing::estimates::Estimate,
    scheduler::order::{Contender, FairQueue},
};

/// Room is left to peers' requests for only this long, so that a peer that hangs holds nobody up.
const LEAVE_ROOM_FOR: Duration = Duration::from_millis(50);

/// What a look has to go by.
pub(super) struct Scene<'a> {
    pub snapshot: &'a Snapshot,
    pub flags: &'a Routing,
    pub estimate: &'a Estimate,
    pub now: Instant,
}

impl Scene<'_> {
    /// Gives at most one request its turn. Returns when to look again, and whether peers have anything to hear.
    pub fn look(&self, order: &mut FairQueue<Job>) -> (Duration, bool) {
        order.postpone_late(self.now);
        let contenders = order.contenders();
        let mut found = Pass::new(self).run(contenders.iter());
        let mut left_since = order.left_to_peers_since;
        if found.turn.is_none() && found.has_peers {
            // A peer's held requests take no slot, so they keep their place.
            let rest = contenders
                .iter()
                .filter(|one| !matches!(one, Contender::Peer(claim) if !claim.is_held()));
            let turn = Pass::new(self).only_for_idle_slots().run(rest).turn;
            left_since = turn.is_some().then(|| left_since.unwrap_or(self.now));
            found.turn =
                turn.filter(|_| left_since.is_some_and(|since| self.now - since >= LEAVE_ROOM_FOR));
        } else {
            left_since = None;
        }
        order.left_to_peers_since = left_since;
        order.last_held = found.has_held.then_some(self.now).or(order.last_held);
        let short = found.is_short_of_decode.then_some(self.now);
        order.last_short_of_decode = short.or(order.last_short_of_decode);
        let has_news = match found.turn {
            Some((id, verdict)) => {
                order.edit(id, |waiter| waiter.job.verdict = verdict);
                order.give_turn(id);
                false
            }
            None => order.set_claims(&found.claims),
        };
        (look_interval(&self.estimate.timing), has_news)
    }

    /// Where a request goes that has waited as long as it may.
    pub fn last_resort(&self, job: &Job, tokens: u64, is_cold: bool) -> Verdict {
        let set = job.suited.slots(self.snapshot);
        let best = Pass::new(self).best_slot(set, job, tokens, is_cold, false);
        best.map_or(Verdict::Anywhere, |best| best.verdict(job))
    }
}
