//! What a request has to send to its client, whether that comes from one worker or from several.

use bytes::Bytes;
use futures_util::{
    StreamExt,
    stream::{self, LocalBoxStream},
};
use hyper::{
    Response, StatusCode,
    header::{CONTENT_TYPE, HeaderValue},
};
use serde_json::{Value, json};

use super::{Events, event, events::EventStream};
use crate::{
    body::Api,
    connector::AttemptId,
    error::{Error, Fault, Outcome},
    generation::Relay,
    request::Request,
};

const EVENT_STREAM: HeaderValue = HeaderValue::from_static("text/event-stream; charset=utf-8");

/// A worker's answer or refusal, or else the proxy's error.
pub(crate) type Served = Result<Response<Content>, Error>;

pub(crate) enum Content {
    Whole(Bytes),
    /// An answer that is too long to hold, or a stream that is passed on unread.
    Pieces(LocalBoxStream<'static, Piece>),
    /// One worker's events, which no stage has been put after.
    Relay(Relay),
    Events(EventStream),
}

pub(crate) struct Piece {
    /// An error cuts the client's connection, which is the only way left to say that the body is incomplete.
    pub data: Result<Bytes, Fault>,
    /// Set on the last piece.
    pub outcome: Option<Outcome>,
}

impl Content {
    /// Gives any other content back.
    pub fn into_events(self) -> Result<EventStream, Self> {
        match self {
            Self::Relay(relay) => Ok(relay.boxed_local()),
            Self::Events(events) => Ok(events),
            other => Err(other),
        }
    }

    /// The outcome of an answer that is whole.
    pub fn outcome(&self, status: StatusCode) -> Option<Outcome> {
        match self {
            Self::Whole(body) if status.is_success() && event::has_abort(body) => {
                Some(Outcome::EngineAborted)
            }
            Self::Whole(_) => Some(Outcome::of(status)),
            _ => None,
        }
    }
}

/// A stream that begins before any worker's does.
pub(super) fn own_response(events: EventStream) -> Response<Content> {
    let mut response = Response::new(Content::Events(events));
    response.headers_mut().insert(CONTENT_TYPE, EVENT_STREAM);
    response
}

/// The events of an answer that is yet to come. hyper polls a body only while its client reads, and the attempts
/// have deadlines to keep.
pub(super) fn in_task(
    request: &Request,
    api: Api,
    served: impl Future<Output = Served> + 'static,
) -> EventStream {
    let (task, id) = (request.spawn(served), request.id);
    stream::once(task)
        .flat_map(move |served| as_events(served, api, id))
        .boxed_local()
}

/// For a client that has its 200 already. Anything but a stream becomes an error event.
pub(crate) fn as_events(served: Served, api: Api, id: AttemptId) -> EventStream {
    let own = |error: Error| (error.status(), error.to_json(id));
    let served = served.map(|answer| (answer.status(), answer.into_body().into_events()));
    let (status, error) = match served {
        Ok((_, Ok(events))) => return events,
        Ok((status, Err(Content::Whole(body)))) if !status.is_success() => {
            (status, refusal(status, &body))
        }
        Ok(_) => own(Error::of_decode(Fault::Unusable(
            "an answer that is not a stream",
        ))),
        Err(error) => own(error),
    };
    let last = Events::new(event::error_event(api, &error, 0)).ending(Some(Outcome::of(status)));
    stream::iter([last]).boxed_local()
}

/// A worker's refusal in OpenAI's shape.
fn refusal(status: StatusCode, body: &[u8]) -> Value {
    match serde_json::from_slice::<Value>(body) {
        Ok(refusal) if refusal["error"].is_object() => refusal,
        _ => json!({"error": {
            "message": String::from_utf8_lossy(body), "type": "invalid_request_error", "code": status.as_u16(),
        }}),
    }
}
