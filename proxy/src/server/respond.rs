//! The proxy's own responses, and the record that every response leaves when it ends.

use std::{
    pin::Pin,
    rc::Rc,
    task::{Context, Poll},
};

use bytes::Bytes;
use hyper::{
    Response, StatusCode,
    body::{Body, Frame, SizeHint},
    header::{ALLOW, CONTENT_TYPE, HeaderValue, RETRY_AFTER, WWW_AUTHENTICATE},
};
use tokio::sync::OwnedSemaphorePermit;

use super::{
    account::{self, Caller},
    watched::Activity,
};
use crate::{
    connector::AttemptId,
    error::{Error, Fault, Outcome},
    handoff::{Answer, AnswerBody, Handoff, Trail},
};

fn with_body(status: StatusCode, content_type: &'static str, body: String) -> Answer {
    let mut response = Response::new(Bytes::from(body).into());
    *response.status_mut() = status;
    response
        .headers_mut()
        .insert(CONTENT_TYPE, HeaderValue::from_static(content_type));
    if matches!(
        status,
        StatusCode::SERVICE_UNAVAILABLE | StatusCode::TOO_MANY_REQUESTS
    ) {
        response
            .headers_mut()
            .insert(RETRY_AFTER, HeaderValue::from_static("1"));
    }
    response
}

pub(super) fn text(status: StatusCode, text: impl Into<String>) -> Answer {
    with_body(status, "text/plain; charset=utf-8", text.into())
}

pub(super) fn json(status: StatusCode, value: &serde_json::Value) -> Answer {
    with_body(status, "application/json", value.to_string())
}

pub(super) fn error(error: &Error, id: AttemptId) -> Answer {
    let mut response = json(error.status(), &error.to_json(id));
    let extra = match error {
        Error::WrongMethod(allowed) => Some((ALLOW, allowed.as_str())),
        Error::Unauthorized => Some((WWW_AUTHENTICATE, "Bearer")),
        _ => None,
    };
    response
        .headers_mut()
        .extend(extra.and_then(|(name, value)| Some((name, HeaderValue::from_str(value).ok()?))));
    response
}

/// What a request holds from its head to its end. Dropping it counts the request.
pub(super) struct Record {
    pub trail: Rc<Trail>,
    pub permit: Option<OwnedSemaphorePermit>,
    handoff: Rc<Handoff>,
    route: &'static str,
    activity: Rc<Activity>,
    /// Present if the request is to be logged.
    caller: Option<Box<Caller>>,
    status: Option<StatusCode>,
    outcome: Outcome,
}

impl Record {
    pub fn new(
        handoff: Rc<Handoff>,
        route: &'static str,
        activity: Rc<Activity>,
        caller: Option<Box<Caller>>,
    ) -> Self {
        Self {
            trail: Rc::new(Trail::new()),
            permit: None,
            handoff,
            route,
            activity,
            caller,
            status: None,
            outcome: Outcome::Aborted,
        }
    }

    pub fn attach(mut self, answer: Answer) -> Response<Recorded> {
        self.status = Some(answer.status());
        answer.map(|body| Recorded { body, record: self })
    }
}

impl Drop for Record {
    fn drop(&mut self) {
        let route = self.route;
        self.handoff
            .meters
            .request_ended(route, self.outcome, self.trail.arrived.elapsed());
        account::end_span(route, self.status, self.outcome, &self.trail);
        if let Some(caller) = &self.caller {
            account::log(caller, route, self.status, self.outcome, &self.trail);
        }
        self.activity.response_ended();
    }
}

pub(super) struct Recorded {
    body: AnswerBody,
    record: Record,
}

impl Drop for Recorded {
    fn drop(&mut self) {
        self.record.outcome = self.body.outcome(self.record.status.unwrap_or_default());
    }
}

impl Body for Recorded {
    type Data = Bytes;
    type Error = Fault;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, Fault>>> {
        Pin::new(&mut self.body).poll_frame(cx)
    }

    fn is_end_stream(&self) -> bool {
        self.body.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.body.size_hint()
    }
}
