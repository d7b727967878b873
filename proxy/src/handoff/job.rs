//! A client's request, ready to be sent any number of times.

use std::{rc::Rc, sync::atomic::Ordering::Relaxed};

use hyper::{HeaderMap, Method, Response, header::HeaderValue, http::uri::PathAndQuery};
use tokio::time::Instant;

use super::{Handoff, Trail, headers, stream::Events};
use crate::{
    body::{Additions, Api, Chunks, JsonBody, Output},
    connector::WorkerMark,
    error::{Deadline, Fault},
    fleet::{Slot, Worker},
    telemetry::span::TRACEPARENT,
    upstream::{Connection, Reply},
};

pub(crate) struct Head {
    pub method: Method,
    pub target: PathAndQuery,
    /// Only those that may be forwarded.
    pub headers: HeaderMap,
    /// A hash of the session that its headers name.
    pub session: Option<u64>,
    pub trail: Rc<Trail>,
}

/// A request for generated text.
pub(super) struct Generation {
    pub head: Head,
    pub api: Api,
    pub body: JsonBody,
    pub streams: bool,
    pub limit: TimeLimit,
}

impl Generation {
    pub fn events(&self) -> Events {
        Events {
            api: self.api,
            hides_reasoning: self.body.hides_reasoning(),
        }
    }

    pub fn leg(
        &self,
        output: Output,
        request_id: &str,
        home: WorkerMark,
        params: Option<&str>,
    ) -> Chunks {
        let in_body =
            (self.api == Api::Responses).then(|| format!("\"{}\"", home.response_id(request_id)));
        self.body.leg(
            self.api,
            output,
            Additions {
                request_id: in_body.as_deref(),
                params,
            },
        )
    }
}

/// When to give up, and what to call that.
#[derive(Clone, Copy)]
pub(super) struct TimeLimit {
    pub at: Instant,
    pub kind: Deadline,
}

impl TimeLimit {
    pub fn fault(self) -> Fault {
        Fault::Late(self.kind)
    }

    pub async fn bound<T>(self, leg: impl Future<Output = Result<T, Fault>>) -> Result<T, Fault> {
        let bounded = tokio::time::timeout_at(self.at, leg);
        bounded.await.unwrap_or(Err(self.fault()))
    }
}

/// Where a leg goes. With no rank, the worker chooses.
#[derive(Clone, Copy)]
pub(super) struct Destination<'a> {
    pub worker: &'a Worker,
    pub rank: Option<u16>,
}

impl<'a> From<&'a Slot> for Destination<'a> {
    fn from(slot: &'a Slot) -> Self {
        let worker = slot.worker();
        let has_ranks = worker.spec.dp_size > 1 || slot.member.info.engines.len() > 1;
        let rank = has_ranks.then_some(slot.rank);
        Self { worker, rank }
    }
}

impl Handoff {
    /// The future borrows nothing, so it can outlive the client's request.
    pub(super) fn send(
        &self,
        connection: Connection,
        to: Destination<'_>,
        head: &Head,
        request_id: &str,
        body: Chunks,
    ) -> impl Future<Output = Result<Response<Reply>, Fault>> + use<> {
        to.worker.legs.fetch_add(1, Relaxed);
        let mut headers = head.headers.clone();
        let request_id = HeaderValue::from_str(request_id).expect("our ids are plain ASCII");
        headers.insert(headers::REQUEST_ID, request_id);
        if let Some(rank) = to.rank {
            headers.insert(headers::RANK, rank.into());
        }
        let span = head.trail.span.borrow().as_ref().map(|request| {
            let mut span = request.leg(to.worker.spec.role.name());
            span.text("server.address", &to.worker.spec.endpoint.host);
            span.number("server.port", to.worker.spec.endpoint.port);
            to.rank.inspect(|&rank| span.number("pdproxy.rank", rank));
            headers.insert(TRACEPARENT, span.traceparent());
            span
        });
        let (method, target) = (head.method.clone(), head.target.clone());
        connection.send(
            self.upstream
                .request(to.worker, method, target, headers, body),
            span,
        )
    }
}
