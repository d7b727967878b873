//! The stage that sends SSE comments on a quiet stream, for `--sse-keep-alive-secs`.
//!
//! Gateways and load balancers close a connection that stays silent, and a queued request can be
//! silent for minutes. A comment needs a response head, so if the first token is late, a 200 goes
//! out ahead of it.

use std::{
    rc::Rc,
    task::{Poll, ready},
    time::Duration,
};

use futures_util::{StreamExt, stream};
use hyper::{
    Response,
    header::{CONTENT_TYPE, HeaderValue},
};
use tokio::time::{Instant, timeout};

use super::{Content, Events, Served, content, events::EventStream};
use crate::{
    request::{Input, Request, forward},
    util::LazyTimer,
};

const COMMENT: &str = ": keep-alive\n\n";
const EVENT_STREAM: HeaderValue = HeaderValue::from_static("text/event-stream; charset=utf-8");

/// Takes the place of [`forward::serve`].
pub(crate) async fn serve(request: Rc<Request>, input: Rc<Input>, period: Duration) -> Served {
    let api = input.api().filter(|_| input.streams);
    let mut served = Box::pin(forward::serve(request.clone(), input));
    let Some(api) = api else { return served.await };
    if let Ok(served) = timeout(period, &mut served).await {
        let stage =
            |events| Content::Events(with_comments(events, Instant::now() + period, period));
        return Ok(served?.map(|content| content.into_events().map_or_else(|other| other, stage)));
    }
    // hyper polls a body only while its client reads, and the attempts have deadlines to keep.
    let (task, id) = (request.spawn(served), request.id);
    let events = stream::once(task).flat_map(move |served| content::as_events(served, api, id));
    let events = with_comments(events.boxed_local(), Instant::now(), period);
    let mut early = Response::new(Content::Events(events));
    early.headers_mut().insert(CONTENT_TYPE, EVENT_STREAM);
    Ok(early)
}

fn with_comments(
    mut events: EventStream,
    mut next_comment: Instant,
    period: Duration,
) -> EventStream {
    let mut timer = LazyTimer::default();
    stream::poll_fn(move |cx| {
        let next = match events.poll_next_unpin(cx) {
            Poll::Ready(next) => next,
            Poll::Pending => {
                ready!(timer.poll_until(cx, next_comment));
                Some(Events::new(COMMENT))
            }
        };
        next_comment = Instant::now() + period;
        Poll::Ready(next)
    })
    .boxed_local()
}
