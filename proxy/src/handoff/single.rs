//! Requests with no transfer: to one worker, or to all.

use std::{cell::Cell, rc::Rc, sync::Arc};

use futures_util::{StreamExt, stream};

use super::{
    Handoff,
    answer::{self, Answer},
    job::{Destination, Head, TimeLimit},
    retry::{Attempts, LegFailure},
    stream::Events,
};
use crate::{
    body::Pieces,
    connector::AttemptId,
    error::Error,
    fleet::{Member, NEEDS_BASELINE, Slot, Snapshot, Worker},
    policy,
    role::Role,
    upstream::Reuse,
};

/// Most workers that one request is being sent to at once.
const MAX_FAN_OUT: usize = 64;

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
    pub body: &'a dyn Fn(&str, &Worker) -> Pieces,
}

impl Handoff {
    pub async fn forward(
        self: &Rc<Self>,
        audience: Audience,
        head: Head,
        body: Pieces,
        id: &Cell<AttemptId>,
    ) -> Result<Answer, Error> {
        let limit = self.time_limit(false);
        let single = Single {
            head: &head,
            events: None,
            limit,
            body: &|_, _| body.clone(),
        };
        self.serve_single(audience, single, &mut Attempts::new(self, id, limit))
            .await
    }

    pub(super) async fn serve_single(
        self: &Rc<Self>,
        audience: Audience,
        single: Single<'_>,
        attempts: &mut Attempts<'_>,
    ) -> Result<Answer, Error> {
        loop {
            let slot = self.choose_single(audience, attempts)?;
            let id = attempts.begin();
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

    fn choose_single(&self, audience: Audience, attempts: &Attempts<'_>) -> Result<Slot, Error> {
        let snapshot = self.fleet.snapshot();
        let set = match audience {
            Audience::AnyWorker => &snapshot.any,
            Audience::OneEngine(_) => &snapshot.alone,
        };
        let slot = policy::choose(set, attempts.avoid());
        slot.cloned()
            .ok_or_else(|| attempts.or_last_failure(nobody_for(audience, &snapshot)))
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
            let load = slot.worker().reserve(slot.rank);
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
        body: Pieces,
        id: AttemptId,
    ) -> Result<Answer, Error> {
        let members: Vec<_> = self
            .fleet
            .snapshot()
            .members
            .iter()
            .filter(|member| member.condition.answers())
            .cloned()
            .collect();
        let single = Single {
            head: &head,
            events: None,
            limit: self.time_limit(false),
            body: &|_, _| body.clone(),
        };
        let results = self.ask_each(&members, single, id).await;
        let is_success = |result: &Result<Answer, _>| {
            result
                .as_ref()
                .is_ok_and(|answer| answer.status().is_success())
        };
        results
            .into_iter()
            .min_by_key(is_success)
            .unwrap_or_else(|| Err(no_workers()))
    }

    /// Such requests may change workers, so none is retried, and none risks a stale connection.
    pub(super) async fn ask_each(
        self: &Rc<Self>,
        members: &[Arc<Member>],
        single: Single<'_>,
        id: AttemptId,
    ) -> Vec<Result<Answer, Error>> {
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
        Slot {
            member: member.clone(),
            rank: 0,
        },
        Destination {
            worker: &member.worker,
            rank: None,
        },
    )
}

pub(super) fn no_workers() -> Error {
    Error::Unavailable("no healthy workers".into())
}

fn nobody_for(audience: Audience, snapshot: &Snapshot) -> Error {
    match audience {
        Audience::AnyWorker => no_workers(),
        Audience::OneEngine(_) if snapshot.serving_count(Role::Decode) == 0 => {
            Error::Unavailable(snapshot.unready_reason().unwrap_or_default())
        }
        Audience::OneEngine(what)
            if snapshot
                .with_role(Role::Decode)
                .any(|member| member.abilities.serves_without_params) =>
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
