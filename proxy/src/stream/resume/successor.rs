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
    fleet::{WorkerId, WorkerView},
    generation::{Generation, Relay, answer},
    request::{Input, Request},
    stream::{content::Content, correct::PromptCounts, events::Events},
};

#[derive(Clone, Copy)]
pub(super) enum Occasion {
    Break,
    /// With the time after which it is given up.
    Move(Duration),
}

/// What must be known of the leg that is to be replaced.
pub(super) struct Current {
    decode: Option<Arc<WorkerView>>,
    failed: Vec<WorkerId>,
    /// Those of the client's own prompt.
    counts: PromptCounts,
}

impl Current {
    pub fn of(relay: &mut Relay) -> Self {
        let (counts, generation) = (relay.prompt_counts(), &relay.generation);
        let decode = generation
            .record
            .decode
            .as_ref()
            .map(|decode| decode.slot.view.clone());
        Self {
            decode,
            failed: generation.history.failed.clone(),
            counts,
        }
    }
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
        let find_until = async |deadline| {
            timeout_at(deadline, self.find())
                .await
                .unwrap_or(Err(Unresumable::NoAnswer))
        };
        if let Occasion::Move(within) = occasion {
            return find_until(Instant::now() + within).await;
        }
        let (deadline, budget) = (
            Instant::now() + context.config.deadlines.first_token,
            &context.retry_budget,
        );
        if !context
            .shared
            .scheduler
            .until_retry(&self.request, deadline)
            .await
        {
            return Err(Unresumable::Limit);
        }
        // The budget is there for a fleet that fails everywhere, and this one has not.
        find_until(deadline).await.inspect(|_| budget.refund(1.0))
    }

    async fn find(&self) -> Result<NextLeg, Unresumable> {
        let Self {
            request,
            input,
            transcript,
            current,
            ..
        } = self;
        let (old, is_chat) = (
            current.decode.as_ref().ok_or(Unresumable::NoAnswer)?,
            transcript.settings.is_chat,
        );
        let snapshot = request.context.fleet.snapshot().clone();
        let eligible = snapshot.eligible_for(input.model().as_deref());
        let avoided = [
            &current.failed[..],
            &fitness::unfit_workers(eligible, old, is_chat)?,
        ]
        .concat();
        let detokenize = async |ids: &[u32]| {
            detokenize::ask_worker(&request.context, input, eligible, &avoided, ids).await
        };
        let mut ids = transcript.prompt_ids()?;
        let cut = cut::find(transcript, &ids, &detokenize).await?;
        ids.extend(&transcript.output_ids[..cut.kept]);

        let mut generation = Generation::another(
            request,
            request.span.as_ref().map(|span| span.part("resume")),
        );
        generation.history.failed.clone_from(&avoided);
        generation.history.group = Some(old.group.key);
        generation.retries.arrivals = self.arrivals;
        let answer = generation
            .run(&Rc::new(input.continued(&ids, cut.kept)))
            .await;
        let mut answer = answer.map_err(|_| Unresumable::NoAnswer)?;
        answer::correct_usage(&mut answer, current.counts.into()).await;
        let new = generation
            .record
            .decode
            .as_ref()
            .ok_or(Unresumable::NoAnswer)?
            .slot
            .view
            .clone();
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
        Ok(NextLeg {
            relay,
            cut,
            first: Events::new(leg.held).ending(leg.outcome),
        })
    }
}
