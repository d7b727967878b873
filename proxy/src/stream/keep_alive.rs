//! Sends SSE comments on a quiet stream, for `--sse-keep-alive-secs`.
//!
//! Gateways and load balancers close a connection that stays silent, and a queued request can be
//! silent for minutes. A comment needs a response head, so if the first token is late, a 200 goes
//! out ahead of it. The request's attempts then go on inside the response's body.

use std::{
    cell::Cell,
    pin::Pin,
    task::{Context, Poll, ready},
    time::Duration,
};

use bytes::Bytes;
use futures_util::future::LocalBoxFuture;
use http_body_util::Either;
use hyper::{
    Response,
    body::{Body, Frame},
    header::{CONTENT_TYPE, HeaderValue},
};
use tokio::time::{Instant, timeout};

use crate::{connector::AttemptId, request::headers, util::LazyTimer};

const COMMENT: &[u8] = b": keep-alive\n\n";
const EVENT_STREAM: &str = "text/event-stream; charset=utf-8";

/// Waits one `period` for the response. If it takes longer, this sets `sent_head` and answers 200,
/// and the response must then come with a body of events.
pub(crate) async fn respond<B>(
    mut response: LocalBoxFuture<'static, Response<B>>,
    period: Duration,
    id: AttemptId,
    sent_head: &Cell<bool>,
) -> Response<Either<B, Box<KeepAlive<B>>>> {
    let kept_alive = |source, next_comment| {
        Either::Right(Box::new(KeepAlive {
            source,
            period,
            next_comment,
            timer: LazyTimer::default(),
        }))
    };
    match timeout(period, &mut response).await {
        Ok(response) if headers::is_event_stream(response.headers()) => {
            response.map(|body| kept_alive(Source::Body(body), Instant::now() + period))
        }
        Ok(response) => response.map(Either::Left),
        Err(_) => {
            sent_head.set(true);
            let mut early = Response::new(kept_alive(Source::Pending(response), Instant::now()));
            let added = early.headers_mut();
            added.insert(CONTENT_TYPE, HeaderValue::from_static(EVENT_STREAM));
            headers::set_request_id(added, id);
            early
        }
    }
}

pub(crate) struct KeepAlive<B> {
    source: Source<B>,
    period: Duration,
    next_comment: Instant,
    timer: LazyTimer,
}

enum Source<B> {
    Pending(LocalBoxFuture<'static, Response<B>>),
    Body(B),
}

impl<B: Body<Data = Bytes> + Unpin> Body for KeepAlive<B> {
    type Data = Bytes;
    type Error = B::Error;

    /// The inner body waits only between whole events, so a comment never lands inside one.
    fn poll_frame(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, B::Error>>> {
        let this = self.get_mut();
        if let Source::Pending(response) = &mut this.source
            && let Poll::Ready(response) = response.as_mut().poll(cx)
        {
            this.source = Source::Body(response.into_body());
        }
        let next = match &mut this.source {
            Source::Body(body) => Pin::new(body).poll_frame(cx),
            Source::Pending(_) => Poll::Pending,
        };
        let frame = match next {
            Poll::Ready(frame) => frame,
            Poll::Pending => {
                ready!(this.timer.poll_until(cx, this.next_comment));
                Some(Ok(Frame::data(Bytes::from_static(COMMENT))))
            }
        };
        this.next_comment = Instant::now() + this.period;
        Poll::Ready(frame)
    }
}
