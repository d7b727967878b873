//! Requests about a response that one worker has stored.

use std::{rc::Rc, sync::Arc};

use hyper::{Method, StatusCode, http::uri::PathAndQuery};
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};

use super::{
    Handoff,
    answer::Answer,
    job::Head,
    retry::Attempts,
    single::{Audience, Single, no_workers, too_old_for, unpinned},
    stream::Events,
};
use crate::{
    body::{Api, Chunks},
    connector::WorkerMark,
    error::Error,
    fleet::{Member, Worker},
    policy::{Placement, Reason},
    role::Role,
    upstream::Reuse,
};

/// Longer than any id of ours or of vLLM's.
const MAX_ID: usize = 1024;

impl Handoff {
    /// Gets or cancels a response.
    pub async fn serve_stored(
        self: &Rc<Self>,
        response: &str,
        head: Head,
        body: Chunks,
    ) -> Result<Answer, Error> {
        let same_body = |_: &str, _: &Worker| body.clone();
        let single = Single {
            events: Some(Events {
                api: Api::Responses,
                hides_reasoning: false,
            }),
            ..self.plain(&head, &same_body)
        };
        let mut attempts = Attempts::new(self, &head.trail, single.limit);
        self.send_home(response, Audience::AnyWorker, single, &mut attempts)
            .await
    }

    /// The state is in one API server's memory, so no other worker is tried, and that one is used
    /// even while it is drained.
    pub(super) async fn send_home(
        self: &Rc<Self>,
        response: &str,
        audience: Audience,
        single: Single<'_>,
        attempts: &mut Attempts<'_>,
    ) -> Result<Answer, Error> {
        let member = self.find_home(response, single).await?;
        if let Audience::OneEngine(what) = audience
            && !member.capabilities.serves_without_params
        {
            return Err(too_old_for(what));
        }
        let (slot, to) = unpinned(&member);
        let id = attempts.begin(None, Placement::new(&slot, Reason::StoredState));
        let answer = self.send_single(&slot, to, single, id, Reuse::Never).await;
        answer.map_err(|failure| failure.report(id))
    }

    /// An id that the proxy made names its worker. For any other, every worker is asked. If none
    /// has it, the first is returned, to refuse the request in its own words.
    async fn find_home(
        self: &Rc<Self>,
        response: &str,
        single: Single<'_>,
    ) -> Result<Arc<Member>, Error> {
        let snapshot = Arc::clone(&self.fleet.snapshot());
        let stores = snapshot
            .members()
            .iter()
            .filter(|member| member.worker.spec.role != Role::Prefill);
        let home = WorkerMark::in_response_id(response);
        if let Some(member) = stores
            .clone()
            .find(|member| Some(WorkerMark::of(&member.worker)) == home)
        {
            return Ok(member.clone());
        }

        let path = format!(
            "/v1/responses/{}",
            utf8_percent_encode(response, NON_ALPHANUMERIC)
        );
        let target = PathAndQuery::try_from(path)
            .ok()
            .filter(|_| response.len() <= MAX_ID);
        let target =
            target.ok_or_else(|| Error::BadRequest("the response's id is too long".into()))?;
        let head = Head {
            method: Method::GET,
            target,
            headers: single.head.headers.clone(),
            session: None,
            trail: single.head.trail.clone(),
        };
        let lookup = Single {
            limit: single.limit,
            ..self.plain(&head, &|_, _| Chunks::default())
        };
        let candidates: Vec<_> = stores
            .filter(|member| member.health.passes_probes())
            .cloned()
            .collect();
        let answers = self.ask_each(&candidates, lookup).await;
        let has_it = answers.iter().position(|answer| {
            answer
                .as_ref()
                .is_ok_and(|answer| answer.status() == StatusCode::OK)
        });
        match (has_it, answers.into_iter().find_map(Result::err)) {
            (None, Some(error)) => Err(error),
            (found, _) => candidates
                .get(found.unwrap_or(0))
                .cloned()
                .ok_or_else(no_workers),
        }
    }
}
