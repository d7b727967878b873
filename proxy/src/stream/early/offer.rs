//! Decides between a transfer's two legs whether prefill's token goes to the client.

use std::{
    cell::{Cell, OnceCell},
    sync::atomic::Ordering::Relaxed,
};

use tokio::sync::oneshot;

use super::answer::PrefillAnswer;
use crate::{
    body::{Changes, FirstTokenSettings, NotEarly, Output},
    connector::{Delivery, Order, PrefillParams},
    fleet::{MoriioMode, Slot, WorkerView},
    request::Input,
    routing::planner::TransferPlan,
    stream::{Events, resume::Transcript},
};

pub(crate) struct EarlyToken {
    settings: FirstTokenSettings,
    /// Takes the stream's first events.
    sender: Cell<Option<oneshot::Sender<Events>>>,
    /// What the client has been sent.
    transcript: Cell<Option<Box<Transcript>>>,
    /// With how many tokens decode's prompt then is.
    pub(super) result: Cell<Result<u64, NotEarly>>,
    /// Whether the current prefill leg is to give the token.
    is_asked_for: Cell<bool>,
    /// If prefill's token is turned down, decode must draw the same one. A second draw would make such tokens rarer.
    seed: OnceCell<String>,
}

fn takes_ids(view: &WorkerView) -> bool {
    view.capabilities.takes_prompt_ids
        && !view.has_rust_frontend()
        && !view.worker.ignores_prompt_ids.load(Relaxed)
}

/// MoRI-IO's prefill drops a recurrent model's last token, and its answer does not show that.
fn computes_whole_prompt(view: &WorkerView) -> bool {
    view.info.cache.is_some() && !view.has_recurrent_state()
}

/// With WRITE, decode caches each full block of its prompt before it computes the last token, which prefill never had.
fn would_cache_a_gap(decode: &WorkerView, prompt_tokens: u64) -> bool {
    let block = decode
        .info
        .cache
        .as_ref()
        .and_then(|cache| cache.block_size);
    decode.worker.spec.mode() == Some(MoriioMode::Write)
        && block.is_none_or(|block| prompt_tokens.is_multiple_of(block.into()))
}

impl EarlyToken {
    pub(super) fn new(settings: FirstTokenSettings, sender: oneshot::Sender<Events>) -> Self {
        Self {
            settings,
            sender: Cell::new(Some(sender)),
            transcript: Cell::new(None),
            result: Cell::new(Err(NotEarly::NoTransfer)),
            is_asked_for: Cell::new(false),
            seed: OnceCell::new(),
        }
    }

    /// Call this before each transfer. Returns whether to [`offer`](Self::offer) its prefill's answer.
    pub fn begin(&self, plan: &TransferPlan) -> bool {
        if self.result.get().is_ok() {
            return false;
        }
        let [prefill, decode] = [&plan.prefill, &plan.decode].map(|leg| &*leg.placement.slot.view);
        let is_after_prefill = plan.order == Order::Serial
            && matches!(
                plan.delivery,
                Delivery::AfterAnswer | Delivery::MoriioRead | Delivery::MoriioWrite
            );
        let obstacle = if !is_after_prefill || !takes_ids(prefill) || !takes_ids(decode) {
            Some(NotEarly::Workers)
        } else {
            (!computes_whole_prompt(prefill)).then_some(NotEarly::ShortenedPrompt)
        };
        self.result
            .set(Err(obstacle.unwrap_or(NotEarly::NoTransfer)));
        self.is_asked_for.set(obstacle.is_none());
        if obstacle.is_none() && !self.settings.is_greedy {
            self.seed.get_or_init(|| fastrand::u32(..).to_string());
        }
        obstacle.is_none()
    }

    /// For the legs that are sent while the client has no token.
    pub fn change_leg<'a>(&'a self, output: Output, changes: &mut Changes<'a>) {
        changes.seed = self.seed.get().map(String::as_str);
        if output == Output::Prefill && self.is_asked_for.get() {
            (changes.returns_ids, changes.may_stop) = (true, !self.settings.has_min_tokens);
        }
    }

    /// Returns whether the token has gone to the client. If so, `input`'s legs go on after it.
    pub fn offer(
        &self,
        input: &Input,
        answer: &[u8],
        params: &PrefillParams,
        decode: &Slot,
    ) -> bool {
        let answer =
            serde_json::from_slice::<PrefillAnswer<'_>>(answer).map_err(|_| NotEarly::Workers);
        self.result.set(answer.and_then(|answer| {
            let text = self.check(&answer, params, &decode.view)?;
            self.send(&answer.events(text, &self.settings));
            input.continue_after(answer.all_ids(), 1);
            Ok(answer.prompt_tokens() + 1)
        }));
        self.result.get().is_ok()
    }

    fn check<'a>(
        &self,
        answer: &'a PrefillAnswer<'_>,
        params: &PrefillParams,
        decode: &WorkerView,
    ) -> Result<&'a str, NotEarly> {
        let tokens = answer.prompt_tokens();
        let length = tokens.saturating_add(self.settings.max_tokens.unwrap_or(2));
        if tokens == 0
            || !takes_ids(decode)
            || !params.lets_decode_add_tokens()
            || would_cache_a_gap(decode, tokens + 1)
        {
            Err(NotEarly::Workers)
        } else if params
            .computed_tokens()
            .is_some_and(|computed| computed != tokens)
        {
            Err(NotEarly::ShortenedPrompt)
        } else if (decode.info.max_model_len).is_none_or(|most| length > most.into()) {
            // Decode's refusal must reach the client as a status.
            Err(NotEarly::Length)
        } else {
            answer.text(&self.settings.stream.stop)
        }
    }

    fn send(&self, events: &[String]) {
        let mut transcript = Box::new(Transcript::new(self.settings.stream.clone()));
        let mut out = Vec::new();
        events
            .iter()
            .for_each(|event| transcript.pass(event.as_bytes(), &mut out));
        transcript.begin_leg(1, "", &mut out);
        self.transcript.set(Some(transcript));
        if let Some(sender) = self.sender.take() {
            let _ = sender.send(Events::new(out));
        }
    }

    /// Decode's events must pass through this, if the token was sent.
    pub(in crate::stream) fn take_transcript(&self) -> Option<Transcript> {
        self.transcript.take().map(|transcript| *transcript)
    }
}
