//! Finds the leg that goes on with a stream.

use std::{rc::Rc, sync::Arc, time::Duration};

use futures_util::StreamExt;
use tokio::time::{Instant, timeout_at};

use super::{
    cut::{self, Cut},
    detokenize, fitness,
    new_leg::NewLeg,
    transcript::Transcript,
};
use crate::{
    body::Unresumable,
    fleet::{Slot, WorkerId, WorkerView},
    generation::{Generation, Relay, answer},
    request::{Input, Request},
    stream::{Content, Events, PromptCounts},
};

/// A move is given up after this long, and the stream goes on where it is.
const MOVE_WITHIN: Duration = Duration::from_secs(30);
/// If its KV has not been fetched in this part of that time, it is computed again.
const FETCH_WITHIN: Duration = Duration::from_secs(10);

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Occasion {
    Break,
    Move,
}

/// What must be known of the leg that is to be replaced.
pub(super) struct Current {
    decode: Option<Slot>,
    failed: Vec<WorkerId>,
    /// Those of the client's own prompt.
    counts: PromptCounts,
}

impl Current {
    pub fn of(relay: &mut Relay) -> Self {
        Self {
            counts: relay.prompt_counts(),
            decode: (relay.generation.record.decode.as_ref()).map(|decode| decode.slot.clone()),
            failed: relay.generation.history.failed.clone(),
        }
    }
}

pub(super) fn decode_of(generation: &Generation) -> Option<&Arc<WorkerView>> {
    Some(&generation.record.decode.as_ref()?.slot.view)
}

pub(super) struct Search {
    pub request: Rc<Request>,
    pub input: Rc<Input>,
    pub transcript: Transcript,
    pub current: Current,
    pub arrivals: u32,
}

/// A leg that has shown that it goes on from the cut.
pub(super) struct NextLeg {
    pub relay: Relay,
    pub cut: Cut,
    pub first: Events,
}

impl Search {
    pub async fn run(&self, occasion: Occasion) -> Result<NextLeg, Unresumable> {
        let context = &self.request.context;
        let find_until = async |deadline, source| {
            let found = timeout_at(deadline, self.find(source)).await;
            found.unwrap_or(Err(Unresumable::NoAnswer))
        };
        if occasion == Occasion::Move {
            let began = Instant::now();
            if let Some(source) = self.source() {
                match find_until(began + FETCH_WITHIN, Some(source)).await {
                    Err(Unresumable::NoAnswer) => {}
                    found => return found,
                }
            }
            return find_until(began + MOVE_WITHIN, None).await;
        }
        let deadline = Instant::now() + context.config.deadlines.first_token;
        let scheduler = &context.shared.scheduler;
        if !scheduler.until_retry(&self.request, deadline).await {
            return Err(Unresumable::Limit);
        }
        let found = find_until(deadline, None).await?;
        // The budget is there for a fleet that fails everywhere, and this one has not.
        context.retry_budget.refund(1.0);
        Ok(found)
    }

    /// The current leg's slot as the fleet knows it now, if another might fetch the stream's KV from it.
    fn source(&self) -> Option<Slot> {
        let (old, snapshot) = (
            self.current.decode.as_ref()?,
            self.request.context.fleet.snapshot(),
        );
        let view = snapshot.view(old.worker().id)?;
        (view.fetches && view.health.passes_probes()).then(|| Slot::new(view, old.rank))
    }

    async fn find(&self, source: Option<Slot>) -> Result<NextLeg, Unresumable> {
        let Self {
            request,
            input,
            transcript,
            current,
            arrivals,
        } = self;
        let old = &current.decode.as_ref().ok_or(Unresumable::NoAnswer)?.view;
        let is_chat = transcript.settings.is_chat;
        let snapshot = request.context.fleet.snapshot().clone();
        let eligible = snapshot.eligible_for(input.model().as_deref());
        let unfit = fitness::unfit_workers(eligible, old, is_chat)?;
        let avoided = [&current.failed[..], &unfit].concat();
        let detokenize = async |ids: &[u32]| {
            detokenize::ask_worker(&request.context, input, eligible, &avoided, ids).await
        };
        let mut ids = transcript.prompt_ids()?;
        let cut = cut::find(transcript, &ids, &detokenize).await?;
        ids.extend(&transcript.output_ids[..cut.kept]);

        let span = request.span.as_ref().map(|span| span.part("resume"));
        let mut generation = Generation::another(request, span);
        generation.history.failed.clone_from(&avoided);
        generation.history.group = Some(old.group.key);
        generation.history.moves_from = source;
        generation.retries.arrivals = *arrivals;
        let answer = generation
            .run(&Rc::new(input.continued(&ids, cut.kept)))
            .await;
        let mut answer = answer.map_err(|_| Unresumable::NoAnswer)?;
        answer::correct_usage(&mut answer, current.counts.into()).await;
        let new = decode_of(&generation).ok_or(Unresumable::NoAnswer)?.clone();
        let Content::Relay(mut relay) = generation.into_content(answer).into_body() else {
            return Err(Unresumable::NoAnswer);
        };

        fitness::check(old, &new)?;
        let mut leg = NewLeg::default();
        loop {
            let events = relay.next().await.ok_or(Unresumable::NoAnswer)?;
            match leg.push(&events, &ids, transcript) {
                Ok(true) => break,
                Ok(false) => {}
                Err(why) => {
                    if is_chat && why == Unresumable::IdsIgnored {
                        fitness::note_ignored_ids(&new.worker);
                    }
                    return Err(why);
                }
            }
        }
        leg.check_text(&ids, transcript, &detokenize).await?;
        let first = Events::new(leg.held).ending(leg.outcome);
        Ok(NextLeg { relay, cut, first })
    }
}
