//! Requests with no transfer: to one worker, or to all.

use std::{rc::Rc, sync::Arc};

use futures_util::{StreamExt, stream};

use super::{
    Handoff,
    answer::{self, Answer},
    job::{Destination, Head, TimeLimit},
    retry::{Attempts, LegFailure},
    stream::Events,
};
use crate::{
    body::{BYTES_PER_TOKEN, Chunks, Prompt},
    connector::AttemptId,
    error::Error,
    fleet::{Cost, EligibleSlots, Member, NEEDS_BASELINE, Slot, Snapshot, Worker},
    policy::{self, Placement, PlacementRequest},
    role::Role,
    upstream::Reuse,
};

/// Most workers that one request is being sent to at once.
pub(super) const MAX_FAN_OUT: usize = 64;

/// Who can serve a request.
#[derive(Clone, Copy)]
pub(crate) enum Audience {
    /// Any API server: the request never reaches an engine.
    AnyWorker,
    /// An engine that can serve a whole request. The text says what is asked of it.
    OneEngine(&'static str),
}

/// One leg, to be sent wherever it is decided.
#[derive(Clone, Copy)]
pub(super) struct Single<'a> {
    pub head: &'a Head,
    /// `None` unless it asks for generated text.
    pub events: Option<Events>,
    pub limit: TimeLimit,
    /// Makes the body, given the leg's request id and its worker.
    pub body: &'a dyn Fn(&str, &Worker) -> Chunks,
    pub cost: Cost,
}

impl Handoff {
    /// A leg whose body is the same on any worker, and whose answer is not generated text.
    pub(super) fn plain<'a>(
        &self,
        head: &'a Head,
        body: &'a dyn Fn(&str, &Worker) -> Chunks,
    ) -> Single<'a> {
        Single {
            head,
            events: None,
            limit: self.time_limit(false),
            body,
            cost: Cost::default(),
        }
    }

    pub async fn forward(
        self: &Rc<Self>,
        audience: Audience,
        model: Option<&str>,
        head: Head,
        body: Chunks,
    ) -> Result<Answer, Error> {
        let same_body = |_: &str, _: &Worker| body.clone();
        let mut single = self.plain(&head, &same_body);
        if let Audience::OneEngine(_) = audience {
            single.cost.context = body.len() as u64 / BYTES_PER_TOKEN;
        }
        let ask = PlacementRequest::new(model.map(Into::into), head.session, Prompt::default());
        self.serve_single(
            audience,
            &ask,
            single,
            &mut Attempts::new(self, &head.trail, single.limit),
        )
        .await
    }

    pub(super) async fn serve_single(
        self: &Rc<Self>,
        audience: Audience,
        ask: &PlacementRequest<'_>,
        single: Single<'_>,
        attempts: &mut Attempts<'_>,
    ) -> Result<Answer, Error> {
        loop {
            self.fleet.until_published().await;
            let placement = self.place_single(audience, ask, attempts)?;
            let mut single = single;
            single.cost.uncached = single.cost.uncached.saturating_sub(placement.cached);
            let slot = placement.slot.clone();
            let id = attempts.begin(None, placement);
            match self
                .send_single(&slot, (&slot).into(), single, id, attempts.reuse())
                .await
            {
                Ok(answer) => {
                    if answer.status().is_success() {
                        attempts.succeeded(&[slot.worker()]);
                    }
                    return Ok(answer);
                }
                Err(failure) => attempts.failed(failure).await?,
            }
        }
    }

    fn place_single(
        &self,
        audience: Audience,
        ask: &PlacementRequest<'_>,
        attempts: &Attempts<'_>,
    ) -> Result<Placement, Error> {
        let snapshot = self.fleet.snapshot();
        let eligible = snapshot.eligible_for(ask.model.as_deref());
        let placement = match audience {
            Audience::AnyWorker => policy::in_turn(&eligible.serving, attempts.avoid()),
            Audience::OneEngine(_) => {
                self.router()
                    .place(&eligible.standalone, ask, attempts.avoid())
            }
        };
        placement.ok_or_else(|| attempts.or_last_failure(nobody_for(audience, &snapshot, eligible)))
    }

    pub(super) async fn send_single(
        self: &Rc<Self>,
        slot: &Slot,
        to: Destination<'_>,
        single: Single<'_>,
        id: AttemptId,
        reuse: Reuse,
    ) -> Result<Answer, LegFailure> {
        let leg = async {
            let load = slot.reserve(single.cost);
            let connection = self.upstream.connect(slot.worker(), reuse).await?;
            let request_id = id.to_string();
            let response = self.send(
                connection,
                to,
                single.head,
                &request_id,
                (single.body)(&request_id, to.worker),
            );
            answer::open(self.clone(), response.await?, load, single.events, id).await
        };
        let answer = single.limit.bound(leg).await;
        answer.map_err(|fault| LegFailure::on(slot.worker(), fault))
    }

    /// Sends the request to every healthy worker. The answer is the first refusal or failure if
    /// there is any, so that success means all of them.
    pub async fn broadcast(
        self: &Rc<Self>,
        head: Head,
        body: Chunks,
        on_success: impl Fn(&Worker),
    ) -> Result<Answer, Error> {
        let members = self.answering_members();
        let results = self
            .ask_each(&members, self.plain(&head, &|_, _| body.clone()))
            .await;
        let is_success = |result: &Result<Answer, _>| {
            result
                .as_ref()
                .is_ok_and(|answer| answer.status().is_success())
        };
        for (member, result) in members.iter().zip(&results) {
            if is_success(result) {
                on_success(&member.worker);
            }
        }
        results
            .into_iter()
            .min_by_key(is_success)
            .unwrap_or_else(|| Err(no_workers()))
    }

    pub(super) fn answering_members(&self) -> Vec<Arc<Member>> {
        let snapshot = self.fleet.snapshot();
        snapshot
            .members()
            .iter()
            .filter(|member| member.health.passes_probes())
            .cloned()
            .collect()
    }

    /// Such requests may change workers, so none is retried, and none risks a stale connection.
    pub(super) async fn ask_each(
        self: &Rc<Self>,
        members: &[Arc<Member>],
        single: Single<'_>,
    ) -> Vec<Result<Answer, Error>> {
        let id = single.head.trail.id.get();
        let asks = stream::iter(members).map(async |member| {
            let (slot, to) = unpinned(member);
            let answer = self.send_single(&slot, to, single, id, Reuse::Never).await;
            answer.map_err(|failure| failure.report(id))
        });
        asks.buffered(MAX_FAN_OUT).collect().await
    }
}

/// For a request to the API server rather than to one rank. Its load is counted on rank 0.
pub(super) fn unpinned(member: &Arc<Member>) -> (Slot, Destination<'_>) {
    (
        Slot::new(member, 0),
        Destination {
            worker: &member.worker,
            rank: None,
        },
    )
}

pub(super) fn no_workers() -> Error {
    Error::Unavailable("no healthy workers".into())
}

fn nobody_for(audience: Audience, snapshot: &Snapshot, eligible: &EligibleSlots) -> Error {
    match audience {
        Audience::AnyWorker => no_workers(),
        Audience::OneEngine(_) if eligible.serving_count(Role::Decode) == 0 => {
            Error::Unavailable(snapshot.why_unready(eligible).unwrap_or_default())
        }
        Audience::OneEngine(what)
            if eligible
                .with_role(Role::Decode)
                .any(|member| member.capabilities.serves_without_params) =>
        {
            Error::Unavailable(format!("no decode worker that can serve {what} is healthy"))
        }
        Audience::OneEngine(what) => too_old_for(what),
    }
}

pub(super) fn too_old_for(what: &str) -> Error {
    Error::BadRequest(format!(
        "{what} must run on a decode worker without a KV transfer, which needs {NEEDS_BASELINE}"
    ))
}
