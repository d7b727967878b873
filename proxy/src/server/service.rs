//! One request, from its head to the response that hyper is given.

use std::{cell::Cell, net::IpAddr, rc::Rc};

use bytes::Bytes;
use hyper::{
    HeaderMap, Request, Response, StatusCode,
    body::{Body, Incoming},
    header::{CONNECTION, CONTENT_TYPE, HeaderValue, ORIGIN},
    http::{request::Parts, uri::PathAndQuery},
};

use super::{
    auth, cors, intake, probes,
    respond::{self, Record, Recorded},
    routes::{self, Forward, Match, Treatment},
    shard::Shard,
    watched::Activity,
    worker_edits, worker_views,
};
use crate::{
    body::{JsonBody, Pieces},
    connector::AttemptId,
    error::Error,
    handoff::{Answer, Audience, Head, headers},
};

struct Call<'a> {
    shard: &'a Shard,
    peer: IpAddr,
    id: Cell<AttemptId>,
    record: Record,
    /// `None` once it has been read.
    body: Option<Incoming>,
}

pub(super) async fn serve(
    shard: &Shard,
    activity: Rc<Activity>,
    peer: IpAddr,
    request: Request<Incoming>,
) -> Response<Recorded> {
    let (head, body) = request.into_parts();
    let (server, serving) = (&shard.server, &shard.server.config.serving);
    let found = routes::find(&head.method, head.uri.path());
    // Copied, so that a stream does not keep hyper's read buffer alive through them.
    let copy = |name| HeaderValue::from_bytes(head.headers.get(name)?.as_bytes()).ok();
    let (client_id, origin) = (
        serving.request_id_headers.iter().find_map(copy),
        copy(&ORIGIN),
    );
    let mut call = Call {
        shard,
        peer,
        id: Cell::new(AttemptId::mint()),
        record: Record::new(
            found.as_ref().map_or("unknown", |found| found.route.name),
            activity,
        ),
        body: Some(body),
    };
    let result = match cors::preflight(&head) {
        Some(answer) => Ok(answer),
        None => call.dispatch(found, head).await,
    };

    let id = call.id.get();
    let mut answer = result.unwrap_or_else(|error| respond::error(&error, id));
    let added = answer.headers_mut();
    added.extend(
        client_id
            .or_else(|| id.to_string().try_into().ok())
            .map(|id| (Some(headers::REQUEST_ID), id)),
    );
    if let Some(origin) = origin {
        cors::mark(&serving.cors_allowed_origins, &origin, added);
    }
    let has_unread_body = call.body.is_some_and(|body| !body.is_end_stream());
    if has_unread_body || server.is_terminating() || server.replaced_at().is_some() {
        added.insert(CONNECTION, HeaderValue::from_static("close"));
    }
    call.record.attach(answer)
}

impl Call<'_> {
    async fn dispatch(
        &mut self,
        found: Result<Match, Error>,
        mut head: Parts,
    ) -> Result<Answer, Error> {
        let Match { route, variable } = found?;
        let server = &self.shard.server;
        if let Some(clearance) = route.treatment.clearance() {
            auth::check(&server.keys, clearance, self.peer, &mut head.headers)?;
        }
        match route.treatment {
            Treatment::Probe(probe) => Ok(probes::answer(self.shard, probe).await),
            Treatment::Refuse(reason) => Err(Error::NotImplemented(reason)),
            Treatment::View(view) => Ok(worker_views::show(server, view, &variable)),
            // These take no place in the queue, so that a full proxy can still be given workers.
            Treatment::Edit(edit) => {
                let (body, query) = (
                    self.read_body(&head.headers).await?,
                    head.uri.query().unwrap_or_default(),
                );
                if server.is_fleet_offered() {
                    return Err(Error::Unavailable(
                        "another process is taking over: ask again".into(),
                    ));
                }
                Ok(Box::pin(worker_edits::apply(server, edit, &variable, query, &body)).await)
            }
            Treatment::Forward(how) => self.forward(how, &variable, head).await,
        }
    }

    async fn forward(
        &mut self,
        how: Forward,
        variable: &str,
        head: Parts,
    ) -> Result<Answer, Error> {
        let bytes = self.admit(&head.headers).await?;
        let mut head = Head {
            method: head.method,
            target: head
                .uri
                .path_and_query()
                .cloned()
                .unwrap_or(PathAndQuery::from_static("/")),
            headers: head.headers,
            arrived: self.record.arrived,
        };
        headers::keep_forwardable(&mut head.headers);
        if let Forward::Generate(api) = how {
            let body = scan(bytes, &mut head.headers)?;
            return self.shard.handoff.generate(api, head, body, &self.id).await;
        }

        let content_type = head.headers.get(CONTENT_TYPE).map(HeaderValue::as_bytes);
        let is_form = content_type.is_some_and(|value| value.starts_with(b"multipart/form-data"));
        let body = match bytes.is_empty() || (is_form && matches!(how, Forward::Upload)) {
            true => Pieces::from(bytes),
            false => scan(bytes, &mut head.headers)?.sanitized(),
        };
        // Boxed, so that requests for generated text need not have room for these.
        Box::pin(self.forward_without_transfer(how, variable, head, body)).await
    }

    async fn forward_without_transfer(
        &self,
        how: Forward,
        variable: &str,
        mut head: Head,
        body: Pieces,
    ) -> Result<Answer, Error> {
        let (handoff, id) = (&self.shard.handoff, &self.id);
        match how {
            Forward::All => handoff.broadcast(head, body, id.get()).await,
            Forward::FlushCache => {
                head.target = PathAndQuery::from_static("/reset_prefix_cache");
                let answer = handoff.broadcast(head, body, id.get()).await?;
                let is_done = answer.status().is_success();
                Ok(if is_done {
                    respond::text(StatusCode::OK, "Cache flushed on all servers")
                } else {
                    answer
                })
            }
            Forward::Stored => handoff.serve_stored(variable, head, body, id.get()).await,
            Forward::Models if let Some(reason) = self.shard.server.unready_reason() => {
                Err(Error::Unavailable(reason))
            }
            Forward::AnyWorker | Forward::Models => {
                handoff.forward(Audience::AnyWorker, head, body, id).await
            }
            Forward::OneEngine | Forward::Upload | Forward::Generate(_) => {
                handoff
                    .forward(Audience::OneEngine("this route"), head, body, id)
                    .await
            }
        }
    }

    /// The body is read before any wait in the queue, as only then can hyper see the client leave.
    async fn admit(&mut self, headers: &HeaderMap) -> Result<Bytes, Error> {
        let server = &self.shard.server;
        if server.is_terminating() {
            return Err(Error::Unavailable("the proxy is shutting down".into()));
        }
        let place = server.admission.enter()?;
        let bytes = self.read_body(headers).await?;
        self.record.permit = Some(server.admission.take_turn(place).await?);
        Ok(bytes)
    }

    async fn read_body(&mut self, headers: &HeaderMap) -> Result<Bytes, Error> {
        let bytes = match &mut self.body {
            Some(body) => intake::read(&self.shard.server, headers, body).await?,
            None => Bytes::new(),
        };
        self.body = None;
        Ok(bytes)
    }
}

/// Workers are told that it is JSON in UTF-8, whatever the client said, since it was read as that.
fn scan(bytes: Bytes, headers: &mut HeaderMap) -> Result<JsonBody, Error> {
    headers.insert(CONTENT_TYPE, HeaderValue::from_static("application/json"));
    JsonBody::scan(bytes).map_err(|error| Error::BadRequest(error.to_string()))
}
