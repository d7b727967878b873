//! A request for generated text: whether it gets two legs or one, and on which slots.

use std::rc::Rc;

use super::{
    Answer, Audience, Handoff, Head,
    job::Generation,
    retry::Attempts,
    single::Single,
    transfer::{self, Handed},
};
use crate::{
    body::{Api, DecodeOnlyReason, JsonBody, Output},
    connector::{Pair, WorkerMark},
    error::Error,
    fleet::{Cost, EligibleSlots, HealthStatus, Reservation, Slot},
    policy::PlacementRequest,
    telemetry::{Awaiting, series},
};

enum Plan {
    Transfer(Pair, [Reservation; 2]),
    Alone(DecodeOnlyReason),
}

impl Handoff {
    pub async fn generate(
        self: &Rc<Self>,
        api: Api,
        head: Head,
        body: JsonBody,
    ) -> Result<Answer, Error> {
        let streams = body.streams();
        let limit = self.time_limit(streams);
        let job = Rc::new(Generation {
            head,
            api,
            body,
            streams,
            limit,
        });
        let (body, trail) = (&job.body, &job.head.trail);
        let ask = PlacementRequest::new(body.model(), job.head.session, body.prompt(api));
        let awaiting = if streams {
            Awaiting::FirstToken
        } else {
            Awaiting::Answer
        };
        let _waiter = self.meters.waiting.enter(awaiting, trail.arrived);
        let mut attempts = Attempts::new(self, trail, limit);
        let is_disaggregated = self.config.workers.disaggregated;
        let result = match body.decode_only_reason(api) {
            None if is_disaggregated => self.hand_off(&job, &ask, &mut attempts).await,
            reason => {
                Box::pin(self.serve_alone(
                    &job,
                    &ask,
                    reason.filter(|_| is_disaggregated),
                    &mut attempts,
                ))
                .await
            }
        };
        if result
            .as_ref()
            .is_ok_and(|answer| answer.status().is_client_error())
        {
            trail.retract_unless_prefilled(self.router());
        }
        self.measure(&job, ask.prompt.tokens, &result);
        result
    }

    fn measure(&self, job: &Generation, tokens: u64, result: &Result<Answer, Error>) {
        let (meters, trail) = (&self.meters, &job.head.trail);
        if self.config.workers.disaggregated {
            meters.as_vllm_router(
                job.api.path(),
                trail.arrived.elapsed(),
                result.as_ref().err(),
            );
        }
        let Ok(answer) = result else { return };
        trail.steps.borrow_mut().opened = answer.body().opened();
        let steps = trail.steps.borrow();
        let cached = steps
            .prefill
            .as_ref()
            .or(steps.decode.as_ref())
            .map_or(0, |placement| placement.cached);
        meters.prompt_tokens.add(&["cached"], cached);
        meters
            .prompt_tokens
            .add(&["uncached"], tokens.saturating_sub(cached));
        if let (Some((_, first_output)), Some(decode), Some(ready)) =
            (steps.opened, &steps.decode, steps.prefilled.or(steps.began))
        {
            meters.first_token(first_output - trail.arrived);
            trail
                .phases()
                .for_each(|phase| meters.phases.record(&[phase.name], phase.length));
            decode.slot.load.record_first_output(first_output - ready);
        }
    }

    async fn hand_off(
        self: &Rc<Self>,
        job: &Rc<Generation>,
        ask: &PlacementRequest<'_>,
        attempts: &mut Attempts<'_>,
    ) -> Result<Answer, Error> {
        let reason = loop {
            self.fleet.until_published().await;
            let (pair, loads) = match self.plan(ask, attempts)? {
                Plan::Transfer(pair, loads) => (pair, loads),
                Plan::Alone(reason) => break reason,
            };
            match transfer::attempt(self, job, &pair, loads, attempts.reuse()).await {
                Ok(Handed::Answer(answer)) => {
                    if answer.status().is_success() {
                        attempts.succeeded(&[pair.prefill.worker(), pair.decode.worker()]);
                    }
                    return Ok(answer);
                }
                Ok(Handed::Nothing) => {
                    attempts.count_arrival();
                    break DecodeOnlyReason::PrefillKeptNothing;
                }
                Err(failure) => attempts.failed(failure).await?,
            }
        };
        Box::pin(self.serve_alone(job, ask, Some(reason), attempts)).await
    }

    fn plan(&self, ask: &PlacementRequest<'_>, attempts: &mut Attempts<'_>) -> Result<Plan, Error> {
        let snapshot = self.fleet.snapshot();
        let eligible = snapshot.eligible_for(ask.model.as_deref());
        if let Some(reason) = self.reason_to_skip_prefill(eligible, ask, attempts) {
            return Ok(Plan::Alone(reason));
        }
        if self.shared.backlog.is_full() {
            return Err(Error::Unavailable(
                "too many broken hand-offs are being cleaned up".into(),
            ));
        }
        let place = |set| self.router().place(set, ask, attempts.avoid());
        let placed = place(&eligible.prefill)
            .and_then(|prefill| Some((place(eligible.partners_of(&prefill.slot)?)?, prefill)));
        let Some((decode, prefill)) = placed else {
            let error = Error::Unavailable(format!(
                "no usable prefill/decode pair: {}",
                eligible.why_no_pair()
            ));
            return Err(attempts.or_last_failure(error));
        };
        let tokens = ask.prompt.tokens;
        let loads = [
            prefill.slot.reserve(Cost {
                uncached: tokens - prefill.cached,
                context: 0,
            }),
            decode.slot.reserve(Cost {
                uncached: 0,
                context: tokens,
            }),
        ];
        let pair = Pair {
            prefill: prefill.slot.clone(),
            decode: decode.slot.clone(),
            id: attempts.begin(Some(prefill), decode),
        };
        Ok(Plan::Transfer(pair, loads))
    }

    fn reason_to_skip_prefill(
        &self,
        eligible: &EligibleSlots,
        ask: &PlacementRequest<'_>,
        attempts: &Attempts<'_>,
    ) -> Option<DecodeOnlyReason> {
        let flags = &self.config.routing;
        // One that has just failed this request may be dead before its probes say so.
        let is_healthy = |slot: &Slot| {
            slot.member.health == HealthStatus::Healthy
                && !attempts.avoid().contains(&slot.worker().id)
        };
        if eligible.standalone.slots.is_empty() {
            None
        } else if ask.prompt.tokens < flags.min_prefill_tokens {
            Some(DecodeOnlyReason::ShortPrompt)
        } else {
            (flags.decode_fallback && !eligible.prefill.slots.iter().any(is_healthy))
                .then_some(DecodeOnlyReason::NoPrefill)
        }
    }

    /// With no `reason`, the fleet is not disaggregated.
    async fn serve_alone(
        self: &Rc<Self>,
        job: &Generation,
        ask: &PlacementRequest<'_>,
        reason: Option<DecodeOnlyReason>,
        attempts: &mut Attempts<'_>,
    ) -> Result<Answer, Error> {
        job.head.trail.steps.borrow_mut().alone = reason;
        if let Some(reason) = reason {
            metrics::counter!(series::DECODE_ONLY, "reason" => reason.label()).increment(1);
        }
        let single = Single {
            head: &job.head,
            events: Some(job.events()),
            limit: job.limit,
            body: &|request_id, worker| {
                job.leg(Output::AsAsked, request_id, WorkerMark::of(worker), None)
            },
            // Only a stream shows when its prompt is done, and most of a request is spent after that.
            cost: Cost {
                uncached: if job.streams { ask.prompt.tokens } else { 0 },
                context: ask.prompt.tokens,
            },
        };
        let audience = Audience::OneEngine(reason.map_or("a request", DecodeOnlyReason::describe));
        match job
            .body
            .previous_response()
            .filter(|_| job.api == Api::Responses)
        {
            Some(response) => self.send_home(&response, audience, single, attempts).await,
            None => self.serve_single(audience, ask, single, attempts).await,
        }
    }
}
