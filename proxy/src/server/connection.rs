//! One client connection, from the TLS handshake to its close. Every wait on the client is bounded.

use std::{
    convert::Infallible, future::poll_fn, net::IpAddr, pin::Pin, rc::Rc, task::Poll, time::Duration,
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
    service,
    shard::Shard,
    watched::{Activity, Phase, Watched},
};
use crate::alarm::Alarm;

const MAX_HEAD: usize = 64 << 10;
/// Longer than the ten minutes of common load balancers, so that they close first.
const KEEP_ALIVE: Duration = Duration::from_secs(620);
/// Closing with input unread resets the connection, which can destroy a refusal on its way.
const LINGER: Duration = Duration::from_secs(2);

pub(super) async fn serve(shard: &Rc<Shard>, stream: TcpStream, peer: IpAddr) {
    let patience = shard.server.config.deadlines.client;
    let io = match &shard.server.client_tls {
        None => Either::Left(stream),
        Some(tls) => match Box::pin(timeout(patience, tls.accept(stream))).await {
            Ok(Ok(stream)) => Either::Right(Box::new(stream)),
            Ok(Err(_)) | Err(_) => return,
        },
    };
    let activity = Rc::new(Activity::new());
    let service = service_fn(|request| {
        activity.request_began(shard.server.handoffs.work.token());
        let response = service::serve(shard, activity.clone(), peer, request);
        // Boxed, so that an idle connection or an open stream does not keep the room for it.
        Box::pin(async { Ok::<_, Infallible>(response.await) })
    });
    let io = TokioIo::new(Watched {
        io,
        activity: activity.clone(),
    });
    let mut http = http1::Builder::new()
        .max_header_size(MAX_HEAD)
        .header_read_timeout(None)
        .serve_connection(io, service);

    let mut alarm = Alarm::default();
    let ended_in_order = poll_fn(|cx| match Pin::new(&mut http).poll(cx) {
        Poll::Ready(result) => Poll::Ready(result.err().is_none_or(|error| error.is_parse())),
        Poll::Pending => match deadline(&activity, patience) {
            Some(deadline) => alarm.poll_until(cx, deadline).map(|()| false),
            None => Poll::Pending,
        },
    });
    if ended_in_order.await {
        let io = http.into_parts().io.into_inner().io;
        drop(activity);
        Box::pin(linger(io)).await;
    }
}

/// While a request is being served, its own deadlines apply.
fn deadline(activity: &Activity, patience: Duration) -> Option<Instant> {
    match (activity.blocked_since(), activity.phase()) {
        (Some(since), _) | (None, Phase::ReadingHead(since)) => Some(since + patience),
        (None, Phase::Idle(since)) => Some(since + KEEP_ALIVE),
        (None, Phase::Serving | Phase::Flushing) => None,
    }
}

async fn linger(mut io: impl AsyncRead + Unpin) {
    let _ = timeout(LINGER, copy(&mut io, &mut sink())).await;
}
