//! The response as hyper sees it. Its body owns the request, and tells it how the response ended.

use std::{
    mem::take,
    pin::Pin,
    rc::Rc,
    task::{Context, Poll, ready},
};

use bytes::Bytes;
use futures_util::StreamExt;
use hyper::{
    Response,
    body::{Body, Frame, SizeHint},
};

use super::Request;
use crate::{
    error::{Error, Fault},
    stream::{Content, Events, Piece, Served},
    upstream::MAX_PIECE,
};

pub(crate) struct ClientBody {
    /// What has been read but not sent yet.
    unsent: Bytes,
    /// It is declared before the request, so that its generations end before that settles.
    rest: Content,
    request: Rc<Request>,
}

/// Answers a request that goes to no worker.
pub(crate) fn answer_locally(
    request: Request,
    result: Result<Response<Bytes>, Error>,
) -> Response<ClientBody> {
    let served = result.map(|response| response.map(Content::Whole));
    ClientBody::respond(request.into(), served)
}

impl ClientBody {
    pub(super) fn respond(request: Rc<Request>, served: Served) -> Response<Self> {
        let mut response = served
            .unwrap_or_else(|error| request.mode.explain(&error, request.id).map(Content::Whole));
        let mut report = request.report();
        report.status = Some(response.status());
        report.outcome = response.body().outcome(response.status());
        report.add_headers(&request, response.headers_mut());
        drop(report);
        response.map(|rest| Self {
            unsent: Bytes::new(),
            rest,
            request,
        })
    }

    fn known_length(&self) -> Option<usize> {
        match &self.rest {
            Content::Whole(body) => Some(self.unsent.len() + body.len()),
            _ => None,
        }
    }
}

impl Body for ClientBody {
    type Data = Bytes;
    type Error = Fault;

    fn poll_frame(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, Fault>>> {
        let this = self.get_mut();
        while this.unsent.is_empty() {
            let piece = |events: Events| Piece {
                data: Ok(events.bytes),
                outcome: events.outcome,
            };
            let next = match &mut this.rest {
                Content::Relay(relay) => ready!(relay.poll_next_unpin(cx)).map(piece),
                Content::Events(events) => ready!(events.poll_next_unpin(cx)).map(piece),
                Content::Pieces(pieces) => ready!(pieces.poll_next_unpin(cx)),
                Content::Whole(body) => (!body.is_empty()).then(|| Piece {
                    data: Ok(take(body)),
                    outcome: None,
                }),
            };
            let Some(Piece { data, outcome }) = next else {
                return Poll::Ready(None);
            };
            if outcome.is_some() {
                this.request.report().outcome = outcome;
            }
            this.unsent = data?;
            // One event can hold a whole answer, which then waits here for a slow client.
            if this.unsent.len() > 2 * MAX_PIECE
                && matches!(this.rest, Content::Relay(_) | Content::Events(_))
            {
                this.unsent = this.request.charge().overdraw(take(&mut this.unsent));
            }
        }
        let data = if this.unsent.len() > MAX_PIECE {
            this.unsent.split_to(MAX_PIECE)
        } else {
            take(&mut this.unsent)
        };
        Poll::Ready(Some(Ok(Frame::data(data))))
    }

    fn is_end_stream(&self) -> bool {
        self.known_length() == Some(0)
    }

    fn size_hint(&self) -> SizeHint {
        self.known_length()
            .map_or_else(SizeHint::new, |length| SizeHint::with_exact(length as u64))
    }
}
