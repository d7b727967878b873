//! One request, from its head to the response that hyper is given.

use std::{net::IpAddr, rc::Rc};

use bytes::Bytes;
use hyper::{
    HeaderMap, Request, Response, StatusCode,
    body::{Body, Incoming},
    header::{CONNECTION, CONTENT_TYPE, HeaderValue, ORIGIN},
    http::{request::Parts, uri::PathAndQuery},
};

use super::{
    account::{self, Caller},
    auth, bulk, cors, intake, probes,
    respond::{self, Record, Recorded},
    routes::{self, Effect, Forward, Handler, Match},
    shard::Shard,
    watched::Activity,
    worker_edits, worker_views,
};
use crate::{
    body::{Chunks, model_in_form},
    error::Error,
    handoff::{Answer, Audience, Head, headers},
    hash, policy,
    telemetry::{Awaiting, span::TRACEPARENT},
};

struct Call<'a> {
    shard: &'a Shard,
    peer: IpAddr,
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
        record: Record::new(
            shard.handoff.clone(),
            found.as_ref().map_or("unknown", |found| found.route.name),
            activity,
            server.config.telemetry.access_log.then(|| {
                Box::new(Caller {
                    peer,
                    request_id: client_id.clone(),
                })
            }),
        ),
        body: Some(body),
    };
    let result = match cors::preflight(&head) {
        Some(answer) => Ok(answer),
        None => call.dispatch(found, head).await,
    };

    let id = call.record.trail.id.get();
    let mut answer = result.unwrap_or_else(|error| respond::error(&error, id));
    let added = answer.headers_mut();
    added.extend(
        client_id
            .or_else(|| id.to_string().try_into().ok())
            .map(|id| (Some(headers::REQUEST_ID), id)),
    );
    if server.config.routing.routing_headers {
        account::add_headers(&call.record.trail, added);
    }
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
            Handler::Probe(probe) => Ok(probes::answer(self.shard, probe).await),
            Handler::Refuse(reason) => Err(Error::NotImplemented(reason)),
            Handler::View(view) => Ok(worker_views::show(server, view, &variable)),
            // These take no place in the queue, so that a full proxy can still be given workers.
            Handler::Edit(edit) => {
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
            Handler::FinishSession => self.finish_session(head.uri.query().unwrap_or_default()),
            Handler::Forward(how) => {
                if let Some(tracer) = &server.tracer {
                    let span = tracer.request(
                        format!("{} {}", head.method, route.name),
                        head.headers.get(TRACEPARENT),
                    );
                    self.record.trail.span.replace(span);
                }
                self.forward(how, &variable, head).await
            }
        }
    }

    async fn forward(
        &mut self,
        how: Forward,
        variable: &str,
        head: Parts,
    ) -> Result<Answer, Error> {
        let bytes = self.admit(&head.headers).await?;
        let handoff = &self.shard.handoff;
        let uses_sessions = handoff.router().uses_sessions();
        let mut head = Head {
            method: head.method,
            target: head
                .uri
                .path_and_query()
                .cloned()
                .unwrap_or(PathAndQuery::from_static("/")),
            session: uses_sessions
                .then(|| policy::session_in_headers(&head.headers))
                .flatten(),
            headers: head.headers,
            trail: self.record.trail.clone(),
        };
        headers::keep_forwardable(&mut head.headers);
        let scan = async |head: &mut Head, bytes| {
            // Workers are told that it is JSON in UTF-8, whatever the client said, since it was read as that.
            head.headers
                .insert(CONTENT_TYPE, HeaderValue::from_static("application/json"));
            let body = bulk::scan(bytes).await?;
            if uses_sessions && head.session.is_none() {
                head.session = body.session().map(|name| hash::of(name.as_bytes()));
            }
            Ok::<_, Error>(body)
        };
        if let Forward::Generate(api) = how {
            let body = scan(&mut head, bytes).await?;
            return handoff.generate(api, head, body).await;
        }

        let content_type = head.headers.get(CONTENT_TYPE).map(HeaderValue::as_bytes);
        let is_form = content_type.is_some_and(|value| value.starts_with(b"multipart/form-data"));
        let (model, body) = match bytes.is_empty() || (is_form && matches!(how, Forward::Upload)) {
            true => (
                model_in_form(&bytes).map(str::to_owned),
                Chunks::from(bytes),
            ),
            false => scan(&mut head, bytes)
                .await
                .map(|body| (body.model().map(String::from), body.sanitized()))?,
        };
        // Boxed, so that requests for generated text need not have room for these.
        Box::pin(self.forward_without_transfer(how, variable, model.as_deref(), head, body)).await
    }

    async fn forward_without_transfer(
        &self,
        how: Forward,
        variable: &str,
        model: Option<&str>,
        head: Head,
        body: Chunks,
    ) -> Result<Answer, Error> {
        let handoff = &self.shard.handoff;
        match how {
            Forward::All(effect) => self.broadcast(effect, head, body).await,
            Forward::Stored => handoff.serve_stored(variable, head, body).await,
            Forward::Models => match self.shard.server.unready_reason() {
                Some(reason) => Err(Error::Unavailable(reason)),
                None => handoff.list_models(head).await,
            },
            Forward::AnyWorker => {
                handoff
                    .forward(Audience::AnyWorker, model, head, body)
                    .await
            }
            Forward::OneEngine | Forward::Upload | Forward::Generate(_) => {
                handoff
                    .forward(Audience::OneEngine("this route"), model, head, body)
                    .await
            }
        }
    }

    async fn broadcast(
        &self,
        effect: Effect,
        mut head: Head,
        body: Chunks,
    ) -> Result<Answer, Error> {
        let handoff = &self.shard.handoff;
        if effect == Effect::FlushedCaches {
            head.target = PathAndQuery::from_static("/reset_prefix_cache");
        }
        let result = handoff
            .broadcast(head, body, |worker| {
                if matches!(effect, Effect::Caches | Effect::FlushedCaches) {
                    worker.forget_prefixes();
                }
            })
            .await;
        // Even after a failure: some workers may have taken an adapter that others refused.
        if effect == Effect::Models {
            handoff.relearn_models().await;
        }
        let is_done = result
            .as_ref()
            .is_ok_and(|answer| answer.status().is_success());
        match effect {
            Effect::FlushedCaches if is_done => Ok(respond::text(
                StatusCode::OK,
                "Cache flushed on all servers",
            )),
            _ => result,
        }
    }

    fn finish_session(&self, query: &str) -> Result<Answer, Error> {
        let name = form_urlencoded::parse(query.as_bytes()).find(|(key, _)| key == "session_id");
        let (_, name) =
            name.ok_or_else(|| Error::BadRequest("the query has no session_id".into()))?;
        self.shard.handoff.router().finish_session(&name);
        Ok(respond::json(
            StatusCode::OK,
            &serde_json::json!({"status": "ok", "session_id": name}),
        ))
    }

    /// The body is read before any wait in the queue, as only then can hyper see the client leave.
    async fn admit(&mut self, headers: &HeaderMap) -> Result<Bytes, Error> {
        let server = &self.shard.server;
        if server.is_terminating() {
            return Err(Error::Unavailable("the proxy is shutting down".into()));
        }
        let place = server.admission.enter()?;
        let bytes = self.read_body(headers).await?;
        let _waiter = self
            .shard
            .handoff
            .meters
            .waiting
            .enter(Awaiting::Turn, self.record.trail.arrived);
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
