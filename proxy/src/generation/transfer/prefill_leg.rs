//! Reads prefill's answer, and learns from it how fast the slot is and what it had cached.

use std::time::Duration;

use hyper::Response;
use tokio::{sync::oneshot, time::Instant};

use super::{hold, leg_state::PrefillAnswer};
use crate::{
    body::{Api, split_off_ids},
    connector::{Connector, Pair, PrefillParams},
    error::{Fault, LegError},
    fleet::{Now, Reservation, Slot},
    generation::answer::Reading,
    request::ShardContext,
    routing::estimates::{PrefillSample, PromptSize},
    stream::PromptCounts,
    upstream::Reply,
};

/// It may list every token of the prompt.
const MAX_ANSWER: usize = 32 << 20;

/// It borrows nothing, so a clean-up can keep it running after the client has left.
pub(super) struct PrefillLeg {
    pub pair: Pair,
    pub connector: &'static dyn Connector,
    pub api: Api,
    pub returns_ids: bool,
    /// Its token may go to the client.
    pub keeps_answer: bool,
    /// `None` if the leg only hands over what the slot has, and so says nothing about its speed.
    pub expected: Option<Expected>,
    /// It holds the leg's load.
    pub reading: Reading,
    pub report_counts: oneshot::Sender<PromptCounts>,
}

/// What the proxy knew when it sent the leg.
pub(super) struct Expected {
    size: PromptSize,
    hits: u64,
    own_work: u64,
    /// All that the slot had to compute, with this prompt.
    work: u64,
}

impl PrefillLeg {
    pub async fn read(
        self,
        response: impl Future<Output = Result<Response<Reply>, LegError>>,
    ) -> Result<PrefillAnswer, LegError> {
        let (context, slot, sent) = (&self.reading.context, &self.pair.prefill, Instant::now());
        let (response, not_before) = if self.connector.may_be_read(slot) {
            let (response, not_before) = hold::await_answer(context, slot, response).await;
            (response, Some(not_before))
        } else {
            (response.await, None)
        };
        let mut response = response?;
        if !response.status().is_success() {
            let refusal = Box::pin(self.reading.open(response)).await?;
            return Ok(PrefillAnswer::Refused(Box::new(refusal)));
        }
        let whole = response.body_mut().read_up_to(MAX_ANSWER).await?;
        if whole.len() > MAX_ANSWER {
            return Err(Fault::Unusable("an answer of more than 32 MiB").into());
        }
        let took = sent.elapsed();

        let (rest, ids) = self
            .returns_ids
            .then(|| split_off_ids(&whole))
            .flatten()
            .unzip();
        let json = rest.as_ref().unwrap_or(&whole);
        let mut params = self.connector.read_answer(&self.pair, json)?;
        let in_params = params.as_ref().and_then(PrefillParams::cached_tokens);
        let (counts, has_hits) = PromptCounts::read(self.api, json, in_params);
        if let Some(params) = &mut params {
            params.prompt_ids = ids;
            params.answer = self.keeps_answer.then(|| match &self.reading.hidden {
                Some(hidden) => hidden.remove_from(whole),
                None => whole,
            });
        }
        if let Some(expected) = self.expected {
            expected.note_speed(context, slot, took, counts.length);
            if has_hits {
                let length = Some(counts.length).filter(|&length| length > 0);
                context
                    .metrics
                    .prefill_hits(expected.hits, counts.cached, length);
            }
        }
        drop(self.reading);
        let _ = self.report_counts.send(counts);
        Ok(params.map_or(PrefillAnswer::KeptNothing, |params| {
            PrefillAnswer::Holding(params, not_before)
        }))
    }
}

impl Expected {
    pub fn of(load: &Reservation, slot: &Slot, size: PromptSize, hits: u64) -> Self {
        Self {
            size,
            hits,
            own_work: load.work(),
            work: slot.load.work_left(Now::read()),
        }
    }

    fn note_speed(&self, context: &ShardContext, slot: &Slot, took: Duration, counted: u64) {
        context.metrics.prefill_duration.record(took);
        slot.load.record_first_output(took);
        slot.worker().speed.record(self.work, took);
        if context.scheduler().slots.is_on {
            let (size, ahead) = (self.size, self.work.saturating_sub(self.own_work));
            context.router().note_prefill(
                slot,
                PrefillSample {
                    size,
                    ahead,
                    took,
                    counted,
                },
            );
        }
    }
}
