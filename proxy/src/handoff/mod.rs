//! Turns one request into its legs, retries them, cleans up after them and relays the answer.

mod answer;
mod cleanup;
pub(crate) mod events;
pub(crate) mod headers;
mod job;
mod legs;
mod retry;
mod single;
mod stored;
mod stream;
mod transfer;

use std::{cell::Cell, rc::Rc, sync::Arc};

use metrics::Histogram;
use tokio::time::Instant;
use tokio_util::task::TaskTracker;

pub(crate) use self::{
    answer::{Answer, AnswerBody},
    job::Head,
    single::Audience,
};
use self::{
    cleanup::Backlog,
    job::{Generation, TimeLimit},
    retry::{Attempts, RetryBudget},
    single::Single,
    transfer::Handed,
};
use crate::{
    body::{AloneReason, Api, JsonBody, Output},
    config::Config,
    connector::{self, AttemptId, Connector, Home, Pair},
    error::{Deadline, Error},
    fleet::Fleet,
    policy,
    telemetry::{GapRecorder, series},
    upstream::Upstream,
};

/// What the hand-offs of all shards have in common.
#[derive(Default)]
pub(crate) struct Shared {
    /// Requests and clean-ups, which a drain waits for.
    pub work: TaskTracker,
    pub backlog: Backlog,
}

/// One shard's means of serving requests.
pub(crate) struct Handoff {
    config: Arc<Config>,
    fleet: Arc<Fleet>,
    shared: Arc<Shared>,
    connector: &'static dyn Connector,
    pub upstream: Upstream,
    retry_budget: RetryBudget,
    gaps: Arc<GapRecorder>,
    prefill_duration: Histogram,
    first_token: Histogram,
}

impl Handoff {
    pub fn new(
        config: Arc<Config>,
        fleet: Arc<Fleet>,
        shared: Arc<Shared>,
        upstream: Upstream,
        gaps: Arc<GapRecorder>,
    ) -> Self {
        Self {
            connector: connector::named(config.workers.kv_connector),
            config,
            fleet,
            shared,
            upstream,
            retry_budget: RetryBudget::full(),
            gaps,
            prefill_duration: metrics::histogram!(series::PREFILL_DURATION),
            first_token: metrics::histogram!(series::FIRST_TOKEN),
        }
    }

    pub fn second_passed(&self) {
        self.upstream.sweep();
        self.retry_budget.second_passed();
    }

    /// Serves a request for generated text. `id` is left naming the last attempt.
    pub async fn generate(
        self: &Rc<Self>,
        api: Api,
        head: Head,
        body: JsonBody,
        id: &Cell<AttemptId>,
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
        let mut attempts = Attempts::new(self, id, limit);
        let is_disaggregated = self.config.workers.disaggregated;
        let result = match job.body.alone_reason(api) {
            None if is_disaggregated => self.hand_off(&job, &mut attempts).await,
            reason => {
                Box::pin(self.serve_alone(&job, reason.filter(|_| is_disaggregated), &mut attempts))
                    .await
            }
        };
        let waited = job.head.arrived.elapsed();
        if is_disaggregated {
            series::record_as_vllm_router(api.path(), waited, result.as_ref().err());
        }
        result.inspect(|answer| {
            if answer.body().is_stream() {
                self.first_token.record(waited);
            }
        })
    }

    async fn hand_off(
        self: &Rc<Self>,
        job: &Rc<Generation>,
        attempts: &mut Attempts<'_>,
    ) -> Result<Answer, Error> {
        loop {
            let pair = self.choose_pair(attempts)?;
            match transfer::attempt(self, job, &pair, attempts.reuse()).await {
                Ok(Handed::Answer(answer)) => {
                    if answer.status().is_success() {
                        attempts.succeeded(&[pair.prefill.worker(), pair.decode.worker()]);
                    }
                    return Ok(answer);
                }
                Ok(Handed::Nothing) => {
                    attempts.count_arrival();
                    let reason = Some(AloneReason::PrefillKeptNothing);
                    return Box::pin(self.serve_alone(job, reason, attempts)).await;
                }
                Err(failure) => attempts.failed(failure).await?,
            }
        }
    }

    fn choose_pair(&self, attempts: &mut Attempts<'_>) -> Result<Pair, Error> {
        if self.shared.backlog.is_full() {
            return Err(Error::Unavailable(
                "too many broken hand-offs are being cleaned up".into(),
            ));
        }
        let snapshot = self.fleet.snapshot();
        let choose = |set| policy::choose(set, attempts.avoid()).cloned();
        let slots = choose(&snapshot.prefill)
            .and_then(|prefill| Some((choose(snapshot.partners_of(&prefill)?)?, prefill)));
        let Some((decode, prefill)) = slots else {
            let reason = snapshot.unready_reason().unwrap_or_default();
            let error = Error::Unavailable(format!("no usable prefill/decode pair: {reason}"));
            return Err(attempts.or_last_failure(error));
        };
        Ok(Pair {
            prefill,
            decode,
            id: attempts.begin(),
        })
    }

    /// With no `reason`, the fleet is not disaggregated.
    async fn serve_alone(
        self: &Rc<Self>,
        job: &Generation,
        reason: Option<AloneReason>,
        attempts: &mut Attempts<'_>,
    ) -> Result<Answer, Error> {
        if let Some(reason) = reason {
            metrics::counter!(series::DECODE_ONLY, "reason" => reason.label()).increment(1);
        }
        let single = Single {
            head: &job.head,
            events: Some(job.events()),
            limit: job.limit,
            body: &|request_id, worker| {
                job.leg(Output::AsAsked, request_id, Home::of(worker), None)
            },
        };
        let audience = Audience::OneEngine(reason.map_or("a request", AloneReason::describe));

        match job
            .body
            .previous_response()
            .filter(|_| job.api == Api::Responses)
        {
            Some(response) => {
                self.send_home(&response, audience, single, attempts.begin())
                    .await
            }
            None => self.serve_single(audience, single, attempts).await,
        }
    }

    /// The time that all of a request's attempts share, until its first output.
    fn time_limit(&self, streams: bool) -> TimeLimit {
        let deadlines = &self.config.deadlines;
        let (wait, kind) = match streams {
            true => (deadlines.first_token, Deadline::FirstToken),
            false => (deadlines.request, Deadline::Request),
        };
        TimeLimit {
            at: Instant::now() + wait,
            kind,
        }
    }
}
