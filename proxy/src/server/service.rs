//! One request, from its head to the response that hyper is given.

use std::{cell::Cell, net::IpAddr, rc::Rc};

use bytes::Bytes;
use hyper::{
    HeaderMap, Request, Response,
    body::{Body, Incoming},
    header::{CONNECTION, CONTENT_TYPE, HeaderValue},
    http::{request::Parts, uri::PathAndQuery},
};

use super::{
    auth::{self, Clearance},
    intake,
    respond::{self, Record, Recorded},
    routes::{self, Forward, Route, Treatment},
    shard::Shard,
    status,
    watched::Activity,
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
    let route = routes::find(head.uri.path());
    // Copied, so that a stream does not keep hyper's read buffer alive through it.
    let client_id = head
        .headers
        .get(headers::REQUEST_ID)
        .map(|id| HeaderValue::from_bytes(id.as_bytes()));
    let mut call = Call {
        shard,
        peer,
        id: Cell::new(AttemptId::mint()),
        record: Record::new(route.map_or("unknown", |route| route.name), activity),
        body: Some(body),
    };
    let result = call.dispatch(route, head).await;

    let id = call.id.get();
    let mut answer = result.unwrap_or_else(|error| respond::error(&error, id));
    if let Ok(id) = client_id.unwrap_or_else(|| id.to_string().try_into()) {
        answer.headers_mut().insert(headers::REQUEST_ID, id);
    }
    let has_unread_body = call.body.is_some_and(|body| !body.is_end_stream());
    if has_unread_body || shard.server.is_terminating() || shard.server.replaced_at().is_some() {
        answer
            .headers_mut()
            .insert(CONNECTION, HeaderValue::from_static("close"));
    }
    call.record.attach(answer)
}

impl Call<'_> {
    async fn dispatch(&mut self, route: Option<Route>, mut head: Parts) -> Result<Answer, Error> {
        let route = route.ok_or(Error::NotFound)?;
        route.check_method(&head.method)?;
        let server = &self.shard.server;
        let mut require =
            |clearance| auth::check(&server.keys, clearance, self.peer, &mut head.headers);
        match route.treatment {
            Treatment::Probe(probe) => Ok(status::probe(self.shard, probe).await),
            Treatment::Refuse(reason) => Err(Error::NotImplemented(reason)),
            Treatment::ListWorkers => require(Clearance::Client).map(|()| status::workers(server)),
            Treatment::Forward(how) => {
                require(if matches!(how, Forward::All) {
                    Clearance::Admin
                } else {
                    Clearance::Client
                })?;
                self.forward(how, head).await
            }
        }
    }

    async fn forward(&mut self, how: Forward, head: Parts) -> Result<Answer, Error> {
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
        let (handoff, id) = (&self.shard.handoff, &self.id);
        if let Forward::Generate(api) = how {
            let body = scan(bytes, &mut head.headers)?;
            return handoff.generate(api, head, body, id).await;
        }

        let content_type = head.headers.get(CONTENT_TYPE).map(HeaderValue::as_bytes);
        let is_form = content_type.is_some_and(|value| value.starts_with(b"multipart/form-data"));
        let body = match bytes.is_empty() || (is_form && matches!(how, Forward::Upload)) {
            true => Pieces::from(bytes),
            false => scan(bytes, &mut head.headers)?.sanitized(),
        };
        // Boxed, so that requests for generated text need not have room for these.
        Box::pin(async {
            match how {
                Forward::All => handoff.broadcast(head, body, id.get()).await,
                Forward::Stored => handoff.find_stored(head, body, id.get()).await,
                Forward::One(audience) => handoff.forward(audience, head, body, id).await,
                _ => {
                    handoff
                        .forward(Audience::DecodeAlone("this route"), head, body, id)
                        .await
                }
            }
        })
        .await
    }

    /// The body is read before any wait in the queue, as only then can hyper see the client leave.
    async fn admit(&mut self, headers: &HeaderMap) -> Result<Bytes, Error> {
        let server = &self.shard.server;
        if server.is_terminating() {
            return Err(Error::Unavailable("the proxy is shutting down".into()));
        }
        let place = server.admission.enter()?;
        let bytes = match &mut self.body {
            Some(body) => intake::read(server, headers, body).await?,
            None => Bytes::new(),
        };
        self.body = None;
        self.record.permit = Some(server.admission.take_turn(place).await?);
        Ok(bytes)
    }
}

/// Workers are told that it is JSON in UTF-8, whatever the client said, since it was read as that.
fn scan(bytes: Bytes, headers: &mut HeaderMap) -> Result<JsonBody, Error> {
    headers.insert(CONTENT_TYPE, HeaderValue::from_static("application/json"));
    JsonBody::scan(bytes).map_err(|error| Error::BadRequest(error.to_string()))
}
