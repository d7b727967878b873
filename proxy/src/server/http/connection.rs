//! Serves a client's connection.
//!
//! This is where a request enters the proxy. [`accept`] gives each connection a task, and [`serve`]
//! runs HTTP on it. Each request then goes to `dispatch.rs`.

use std::{
    cell::Cell,
    convert::Infallible,
    future::poll_fn,
    ops::ControlFlow::{self, Break, Continue},
    pin::Pin,
    rc::Rc,
    task::Poll,
    time::Duration,
};

use futures_util::{FutureExt, future};
use hyper::{
    Request, Response,
    body::{Body, Incoming},
    server::conn::http1,
    service::service_fn,
};
use hyper_util::rt::TokioIo;
use tokio::{
    io::{AsyncRead, AsyncWrite, AsyncWriteExt, copy, sink},
    net::{TcpListener, TcpStream},
    task::spawn_local,
    time::timeout,
};
use tokio_util::sync::CancellationToken;

use super::{
    client_io::ClientIo,
    detached::{ChunkWriter, Detachable},
    http2, long_upload, tls,
};
use crate::{
    listen,
    request::{ClientBody, Upload},
    server::{Ends, Shard, dispatch::MAX_HEAD, shard::OpenConnection},
    util::LazyTimer,
};

/// The limit on each of hyper's two buffers, which never shrink.
const MAX_BUFFER: usize = 2 * MAX_HEAD;
/// How long to discard a client's input before closing. Closing with input unread resets the
/// connection, and the client could then lose our last response.
const LINGER: Duration = Duration::from_secs(2);

/// Why hyper has let go of an HTTP/1 connection.
enum Next {
    Close,
    /// A stream can go on without hyper.
    Detach(Detachable),
    /// The client has begun with HTTP/2's preface, as it also does after choosing that by ALPN.
    Http2,
}

pub(crate) async fn accept(shard: &Rc<Shard>, listener: TcpListener, stop: &CancellationToken) {
    let port = listener.local_addr().map_or(0, |address| address.port());
    listen::accept_until(listener, stop, |stream, peer| {
        let open = OpenConnection::new(shard.clone());
        let peer = peer.ip();
        spawn_local(async move {
            let io = serve(&open.shard, stream, Ends { peer, port }).await;
            drop(open);
            if let Some(mut io) = io {
                let _ = Box::pin(timeout(LINGER, copy(&mut io, &mut sink()))).await;
            }
        });
    })
    .await;
}

/// Serves a connection's requests. If it ends in good order, this returns it to be lingered on.
pub(super) async fn serve(
    shard: &Rc<Shard>,
    stream: TcpStream,
    ends: Ends,
) -> Option<impl AsyncRead + Unpin + use<>> {
    let server = &shard.server;
    let io = tls::accept(server, stream).await?;
    let (mut client, mut timer) = (ClientIo::new(io), LazyTimer::default());
    loop {
        // Boxed, so that a detached stream does not keep the room for hyper.
        let (returned, next) = Box::pin(run_http1(shard, ends, client, &mut timer)).await?;
        client = returned;
        let is_last = match next {
            Next::Detach(response) => response.is_last,
            Next::Http2 if !server.config().serving.disable_http2 => {
                Box::pin(http2::serve(shard, ends, &mut client)).await;
                return Some(client.io);
            }
            Next::Http2 | Next::Close => return Some(client.io),
        };
        let (activity, mut writer) = (client.activity.clone(), ChunkWriter::default());
        let rest = async {
            poll_fn(|cx| writer.poll_send(&mut client, cx)).await?;
            if is_last {
                client.shutdown().await
            } else {
                Ok(())
            }
        };
        activity.unless_late(server, &mut timer, rest).await?.ok()?;
        if is_last {
            return Some(client.io);
        }
    }
}

/// Serves requests in HTTP/1. Returns `None` if the connection breaks.
async fn run_http1<T: AsyncRead + AsyncWrite + Unpin + 'static>(
    shard: &Shard,
    ends: Ends,
    mut client: ClientIo<T>,
    timer: &mut LazyTimer,
) -> Option<(ClientIo<T>, Next)> {
    let mut response = None;
    loop {
        match run_hyper(shard, ends, client, timer, response).await? {
            (client, Break(next)) => return Some((client, next)),
            (returned, Continue(request)) => {
                let served = Box::pin(long_upload::serve(shard, ends, returned, *request)).await?;
                (client, response) = (served.0, Some(served.1));
            }
        }
    }
}

/// Runs hyper until it lets go, or meets a long upload. `response` answers the first request that it reads.
async fn run_hyper<T: AsyncRead + AsyncWrite + Unpin>(
    shard: &Shard,
    ends: Ends,
    client: ClientIo<T>,
    timer: &mut LazyTimer,
    response: Option<Response<ClientBody>>,
) -> Option<(ClientIo<T>, ControlFlow<Next, Box<Request<Incoming>>>)> {
    let (server, activity) = (&shard.server, &client.activity.clone());
    let (detachable, long, response) = (&Cell::new(None), &Cell::new(None), Cell::new(response));
    let service = service_fn(|request: Request<Incoming>| {
        let announced = request.body().size_hint().lower();
        activity.request_began(server.shared.work.token(), announced);
        let allowed = Detachable::for_request(&request);
        let handling = if let Some(response) = response.take() {
            future::ready(response).boxed_local()
        } else if long_upload::is_long(&request) {
            // hyper can be dropped now, because it reads no head before it has flushed the last response.
            long.set(Some(Box::new(request)));
            future::pending().boxed_local()
        } else {
            server
                .routes
                .handle(shard, ends, request.map(Upload::Frames))
        };
        handling.map(move |response| {
            detachable.set(allowed.and_then(|allowed| allowed.with_response(&response)));
            Ok::<_, Infallible>(response.map(|body| activity.response_began(body)))
        })
    });
    let mut http = http1::Builder::new()
        .max_header_size(MAX_HEAD)
        .max_buf_size(MAX_BUFFER)
        // hyper then copies events into one buffer. All that are waiting leave in one write, and
        // the buffer that they were read into is free again before the next read.
        .writev(false)
        .header_read_timeout(None)
        .serve_connection(TokioIo::new(client), service);

    let served = poll_fn(|cx| match Pin::new(&mut http).poll(cx) {
        Poll::Ready(Err(error)) if !error.is_parse() => Poll::Ready(Err(error)),
        Poll::Ready(Err(error)) if error.is_parse_version_h2() => {
            Poll::Ready(Ok(Break(Next::Http2)))
        }
        Poll::Ready(_) => Poll::Ready(Ok(Break(Next::Close))),
        Poll::Pending => match (long.take(), detachable.get()) {
            (Some(request), _) => Poll::Ready(Ok(Continue(request))),
            (_, Some(response)) if activity.try_detach() => {
                Poll::Ready(Ok(Break(Next::Detach(response))))
            }
            _ => Poll::Pending,
        },
    });
    let next = activity.unless_late(server, timer, served).await?.ok()?;
    let parts = http.into_parts();
    let mut client = parts.io.into_inner();
    client.put_back(&parts.read_buf);
    Some((client, next))
}
