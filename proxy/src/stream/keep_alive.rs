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

use futures_util::{StreamExt, future::LocalBoxFuture, stream};
use tokio::time::{Instant, timeout};

use super::{Content, Events, Served, content, events::EventStream};
use crate::{body::Api, request::Request, util::LazyTimer};

const COMMENT: &str = ": keep-alive\n\n";

/// `api` is that of a request for a stream.
pub(crate) async fn serve(
    request: Rc<Request>,
    api: Option<Api>,
    mut served: LocalBoxFuture<'static, Served>,
    period: Duration,
) -> Served {
    let Some(api) = api else { return served.await };
    if let Ok(served) = timeout(period, &mut served).await {
        let stage =
            |events| Content::Events(with_comments(events, Instant::now() + period, period));
        return Ok(served?.map(|content| content.into_events().map_or_else(|other| other, stage)));
    }
    let events = content::in_task(&request, api, served);
    Ok(content::own_response(with_comments(
        events,
        Instant::now(),
        period,
    )))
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
