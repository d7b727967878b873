//! One client connection, from the TLS handshake to its close. Every wait on the client is bounded.

use std::{
    convert::Infallible,
    future::poll_fn,
    net::IpAddr,
    pin::Pin,
    rc::Rc,
    task::{Context, Poll, ready},
    time::Duration,
};

use hyper::{server::conn::http1, service::service_fn};
use hyper_util::rt::TokioIo;
use tokio::{
    io::{AsyncRead, copy, sink},
    net::TcpStream,
    time::{Instant, timeout},
};
use tokio_util::either::Either;

use super::{
    Server, service,
    shard::Shard,
    watched::{Activity, Phase, Watched},
};
use crate::timer::LazyTimer;

const MAX_HEAD: usize = 64 << 10;
/// Of hyper's, in each direction. They stay as large as they have ever had to be.
const MAX_BUFFER: usize = 2 * MAX_HEAD;
/// Longer than the ten minutes of common load balancers, so that they close first.
const KEEP_ALIVE: Duration = Duration::from_secs(620);
/// Closing with input unread resets the connection, which can destroy a refusal on its way.
const LINGER: Duration = Duration::from_secs(2);
/// After a takeover, time for an idle client's next request, whose response will tell it to
/// reconnect. Closing sooner could cross that request and lose it.
const IDLE_GRACE: Duration = Duration::from_secs(5);

/// Returns the connection if it should [`linger`].
pub(super) async fn serve(
    shard: &Rc<Shard>,
    stream: TcpStream,
    peer: IpAddr,
) -> Option<impl AsyncRead + Unpin + use<>> {
    let patience = shard.server.config.deadlines.client;
    let io = match &shard.server.client_tls {
        None => Either::Left(stream),
        Some(tls) => match Box::pin(timeout(patience, tls.accept(stream))).await {
            Ok(Ok(stream)) => Either::Right(Box::new(stream)),
            Ok(Err(_)) | Err(_) => return None,
        },
    };
    let activity = Rc::new(Activity::new());
    let service = service_fn(|request| {
        activity.request_began(shard.server.handoffs.work.token());
        let response = service::serve(shard, activity.clone(), peer, request);
        // Boxed, so that an idle connection or an open stream does not keep the room for it.
        Box::pin(async { Ok::<_, Infallible>(response.await) })
    });
    let io = TokioIo::new(Watched::new(io, activity.clone()));
    let mut http = http1::Builder::new()
        .max_header_size(MAX_HEAD)
        .max_buf_size(MAX_BUFFER)
        // Events are copied into one buffer. Any number that are waiting then leave in one write,
        // and the buffer that they were read into is free again before the next read.
        .writev(false)
        .header_read_timeout(None)
        .serve_connection(io, service);

    let mut alarm = LazyTimer::default();
    let ended_in_order = poll_fn(|cx| match Pin::new(&mut http).poll(cx) {
        Poll::Ready(result) => Poll::Ready(result.err().is_none_or(|error| error.is_parse())),
        Poll::Pending => poll_patience(&shard.server, &activity, &mut alarm, cx).map(|()| false),
    });
    ended_in_order
        .await
        .then(|| http.into_parts().io.into_inner().io)
}

/// Ready once the client has kept us waiting too long. A request being served has deadlines of its own.
fn poll_patience(
    server: &Server,
    activity: &Activity,
    alarm: &mut LazyTimer,
    cx: &mut Context<'_>,
) -> Poll<()> {
    let patience = server.config.deadlines.client;
    let (since, limit) = match (activity.blocked_since(), activity.phase()) {
        (Some(since), _) | (None, Phase::ReadingHead(since)) => {
            return alarm.poll_until(cx, since + patience);
        }
        (None, Phase::Serving | Phase::Flushing) => return Poll::Pending,
        (None, Phase::Opened(since)) => (since, patience),
        (None, Phase::Idle(since)) => (since, KEEP_ALIVE),
    };
    // Looking once in each grace period spares a takeover from having to wake every connection.
    loop {
        let grace_ends = server.replaced_at().map(|at| at.max(since) + IDLE_GRACE);
        let deadline = grace_ends.map_or(since + limit, |ends| ends.min(since + limit));
        let now = Instant::now();
        if deadline <= now {
            return Poll::Ready(());
        }
        ready!(alarm.poll_no_later_than(cx, deadline.min(now + IDLE_GRACE)));
    }
}

pub(super) async fn linger(mut io: impl AsyncRead + Unpin) {
    let _ = timeout(LINGER, copy(&mut io, &mut sink())).await;
}
