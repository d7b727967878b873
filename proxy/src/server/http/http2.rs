//! Serves a client that speaks HTTP/2.
//!
//! hyper runs each stream as a task, and drops it when the client resets the stream. So a cancelled
//! stream settles its request just as a closed connection does.

use std::{
    cell::Cell,
    convert::Infallible,
    future::poll_fn,
    mem::take,
    pin::{Pin, pin},
    rc::Rc,
    task::{Context, Poll, ready},
    time::Duration,
};

use bytes::Bytes;
use hyper::{
    Method, Request,
    body::{Body, Frame, Incoming, SizeHint},
    rt::Executor,
    server::conn::http2,
    service::service_fn,
};
use hyper_util::rt::TokioIo;
use tokio::{
    io::{AsyncRead, AsyncWrite},
    task::spawn_local,
    time::{Instant, MissedTickBehavior, interval_at},
};

use super::activity::KEEP_ALIVE;
use crate::{
    request::{ClientBody, Upload},
    server::{Ends, Shard, dispatch::MAX_HEAD},
    util::LazyTimer,
};

/// A gateway opens another connection beyond this, which may then go to another shard.
const MAX_STREAMS: u32 = 256;
/// A client that resets more streams before the proxy has even seen them is cut off. A gateway may
/// well cancel all that it has open.
const MAX_UNSEEN_RESETS: usize = MAX_STREAMS as usize;
/// How much of one response waits here for a slow client.
const MAX_UNSENT: usize = 64 << 10;
/// hyper asks for more only once the client has taken all of the last piece, and only that shows progress.
const MAX_PIECE: usize = 4 << 10;
const CHECK_EVERY: Duration = Duration::from_secs(1);

tokio::task_local! {
    /// Since when hyper has not asked for more of the stream's body. It stops asking while the
    /// client takes no data.
    static BLOCKED_SINCE: Cell<Option<Instant>>;
}

pub(super) async fn serve(shard: &Rc<Shard>, ends: Ends, io: impl AsyncRead + AsyncWrite + Unpin) {
    let (server, client_timeout) = (&shard.server, shard.server.client_timeout);
    // `work` holds up a drain. It outlasts the streams, whose last bytes may still be unsent.
    let (last_busy, work) = (Cell::new(None), Cell::new(None));
    let service = service_fn(|request: Request<Incoming>| {
        last_busy.set(Some(Instant::now()));
        work.set(Some(server.shared.work.token()));
        let (shard, has_body) = (shard.clone(), request.method() != Method::HEAD);
        async move {
            let request = request.map(Upload::Frames);
            let response = shard.server.routes.handle(&shard, ends, request).await;
            BLOCKED_SINCE.with(|since| since.set(Some(Instant::now())));
            Ok::<_, Infallible>(response.map(|body| StreamBody {
                body: has_body.then_some(body),
                unsent: Bytes::new(),
            }))
        }
    });
    let open_streams = Rc::new(Cell::new(0));
    let tasks = StreamTasks {
        client_timeout,
        open: open_streams.clone(),
    };
    let connection = http2::Builder::new(tasks)
        .max_concurrent_streams(MAX_STREAMS)
        .max_pending_accept_reset_streams(MAX_UNSEEN_RESETS)
        .max_header_list_size(MAX_HEAD as u32)
        .max_send_buf_size(MAX_UNSENT)
        .serve_connection(TokioIo::new(io), service);

    let (mut connection, opened, mut closing_since) = (pin!(connection), Instant::now(), None);
    // A process that has been replaced may keep a port, and must serve its new clients for a moment.
    let mut checks = interval_at(opened + CHECK_EVERY, CHECK_EVERY);
    checks.set_missed_tick_behavior(MissedTickBehavior::Delay);
    loop {
        let now = tokio::select! {
            biased;
            _ = checks.tick() => Instant::now(),
            _ = &mut connection => return,
        };
        if open_streams.get() > 0 {
            last_busy.set(Some(now));
        }
        let idle = now - last_busy.get().max(closing_since).unwrap_or(opened);
        if closing_since.is_some() || last_busy.get().is_none() {
            if idle > client_timeout {
                return;
            }
        } else if idle > CHECK_EVERY {
            work.set(None);
        }
        if closing_since.is_none() && (server.is_closing_connections() || idle > KEEP_ALIVE) {
            // This sends GOAWAY. Open streams go on, and the client takes new ones elsewhere.
            connection.as_mut().graceful_shutdown();
            closing_since = Some(now);
        }
    }
}

/// Runs a connection's streams, and resets one whose client has stopped reading it.
#[derive(Clone)]
struct StreamTasks {
    client_timeout: Duration,
    open: Rc<Cell<u32>>,
}

/// Counts a stream until its task ends, even by a panic.
struct OpenStream(Rc<Cell<u32>>);

impl Drop for OpenStream {
    fn drop(&mut self) {
        self.0.update(|open| open - 1);
    }
}

impl<F: Future<Output = ()> + 'static> Executor<F> for StreamTasks {
    fn execute(&self, stream: F) {
        self.open.update(|open| open + 1);
        let (counted, limit) = (OpenStream(self.open.clone()), self.client_timeout);
        let (mut stream, mut timer) = (Box::pin(stream), LazyTimer::default());
        let run = poll_fn(move |cx| {
            let _counted = &counted;
            match (stream.as_mut().poll(cx), BLOCKED_SINCE.with(Cell::get)) {
                (Poll::Pending, Some(since)) => timer.poll_until(cx, since + limit),
                (polled, _) => polled,
            }
        });
        spawn_local(BLOCKED_SINCE.scope(Cell::new(None), run));
    }
}

struct StreamBody {
    /// It is `None` for a HEAD request, whose body hyper leaves out only in HTTP/1.
    body: Option<ClientBody>,
    unsent: Bytes,
}

impl Body for StreamBody {
    type Data = Bytes;
    type Error = <ClientBody as Body>::Error;

    fn poll_frame(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, Self::Error>>> {
        let Self { body, unsent } = self.get_mut();
        BLOCKED_SINCE.with(|since| since.set(None));
        if let Some(body) = body.as_mut().filter(|_| unsent.is_empty())
            && let Some(frame) = ready!(Pin::new(body).poll_frame(cx))
        {
            *unsent = frame?.into_data().unwrap_or_default();
        }
        BLOCKED_SINCE.with(|since| since.set(Some(Instant::now())));
        // Even an empty slice would keep the read buffer.
        let piece = if unsent.len() > MAX_PIECE {
            unsent.split_to(MAX_PIECE)
        } else {
            take(unsent)
        };
        Poll::Ready((!piece.is_empty()).then(|| Ok(Frame::data(piece))))
    }

    fn is_end_stream(&self) -> bool {
        self.unsent.is_empty() && self.body.as_ref().is_none_or(Body::is_end_stream)
    }

    /// hyper asks before the first piece.
    fn size_hint(&self) -> SizeHint {
        self.body.as_ref().map(Body::size_hint).unwrap_or_default()
    }
}
