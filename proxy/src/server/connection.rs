//! Takes a client from its connection to its request's route.
//!
//! This is where a request enters the proxy. [`accept`] gives each connection a task, [`serve`] runs
//! HTTP on it, and [`handle`] starts an [`Exchange`] for each request.

use std::{
    cell::Cell, convert::Infallible, future::poll_fn, net::IpAddr, pin::Pin, rc::Rc, task::Poll,
    time::Duration,
};

use futures_util::FutureExt;
use hyper::{
    Request, Response,
    body::{Body, Incoming},
    header::{CONNECTION, HeaderValue, ORIGIN},
    http::request::Parts,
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
use tokio_util::{either::Either, sync::CancellationToken};

use super::{
    auth,
    client_io::ClientIo,
    cors,
    detached::{ChunkWriter, Detachable},
    local,
    routes::{self, Handler, Match},
    shard::{OpenConnection, Shard},
};
use crate::{
    error::Error,
    exchange::{Caller, ClientBody, Exchange, Upload, headers::REQUEST_ID},
    listen,
    timer::LazyTimer,
};

const MAX_HEAD: usize = 64 << 10;
/// The limit on each of hyper's two buffers, which never shrink.
const MAX_BUFFER: usize = 2 * MAX_HEAD;
/// How long to discard a client's input before closing. Closing with input unread resets the
/// connection, and the client could then lose our last response.
const LINGER: Duration = Duration::from_secs(2);

pub(super) async fn accept(shard: &Rc<Shard>, listener: TcpListener, stop: &CancellationToken) {
    listen::accept_until(listener, stop, |stream, peer| {
        let open = OpenConnection::new(shard.clone());
        spawn_local(async move {
            let io = serve(&open.shard, stream, peer.ip()).await;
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
    shard: &Shard,
    stream: TcpStream,
    peer: IpAddr,
) -> Option<impl AsyncRead + Unpin + use<>> {
    let server = &shard.server;
    let tls = server.credentials.for_clients.load().tls.clone();
    let io = match tls {
        None => Either::Left(stream),
        Some(tls) => {
            let handshake = timeout(server.config.deadlines.client, tls.accept(stream));
            Either::Right(Box::new(Box::pin(handshake).await.ok()?.ok()?))
        }
    };
    let (mut client, mut timer) = (ClientIo::new(io), LazyTimer::default());
    loop {
        // Boxed, so that a detached stream does not keep the room for hyper.
        let (returned, detached) = Box::pin(run_hyper(shard, peer, client, &mut timer)).await?;
        client = returned;
        let Some(Detachable { is_last }) = detached else {
            return Some(client.io);
        };
        let (activity, mut writer) = (client.activity.clone(), ChunkWriter::default());
        let rest = async {
            poll_fn(|cx| writer.poll_send(&mut client, cx)).await?;
            match is_last {
                true => client.shutdown().await,
                false => Ok(()),
            }
        };
        activity.unless_late(server, &mut timer, rest).await?.ok()?;
        if is_last {
            return Some(client.io);
        }
    }
}

/// Has hyper serve requests until the connection ends in good order, or until a stream can go on
/// without hyper.
async fn run_hyper<T: AsyncRead + AsyncWrite + Unpin>(
    shard: &Shard,
    peer: IpAddr,
    client: ClientIo<T>,
    timer: &mut LazyTimer,
) -> Option<(ClientIo<T>, Option<Detachable>)> {
    let (server, activity) = (&shard.server, &client.activity.clone());
    let detachable = &Cell::new(None);
    let service = service_fn(|request: Request<Incoming>| {
        let announced = request.body().size_hint().lower();
        activity.request_began(server.exchanges.work.token(), announced);
        let allowed = Detachable::for_request(&request);
        // Boxed, so that an idle connection does not keep the room for it.
        Box::pin(handle(shard, peer, request).map(move |response| {
            detachable.set(allowed.and_then(|allowed| allowed.with_response(&response)));
            Ok::<_, Infallible>(response.map(|body| activity.response_began(body)))
        }))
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
        Poll::Ready(_) => Poll::Ready(Ok(None)),
        Poll::Pending => match detachable.get() {
            Some(response) if activity.try_detach() => Poll::Ready(Ok(Some(response))),
            _ => Poll::Pending,
        },
    });
    let detached = activity.unless_late(server, timer, served).await?.ok()?;
    let parts = http.into_parts();
    let mut client = parts.io.into_inner();
    client.put_back(&parts.read_buf);
    Some((client, detached))
}

/// Answers one request.
async fn handle(shard: &Shard, peer: IpAddr, request: Request<Incoming>) -> Response<ClientBody> {
    let (server, config) = (&shard.server, &shard.server.config);
    let (mut head, body) = request.into_parts();
    let mut upload = Upload::new(body);
    // These values are copied, so that a stream does not keep hyper's read buffer alive through them.
    let copy = |name| HeaderValue::from_bytes(head.headers.get(name)?.as_bytes()).ok();
    let client_id = config.serving.request_id_headers.iter().find_map(copy);
    let origin = copy(&ORIGIN);

    routes::strip_final_slash(&mut head.uri);
    let found = routes::find(&head.method, head.uri.path(), &config.routing.pass_route);
    let route = found.as_ref().map_or("unknown", |found| found.route.name);
    let caller = config.telemetry.access_log.then(|| {
        let request_id = client_id.clone();
        Box::new(Caller { peer, request_id })
    });
    let exchange = Exchange::begin(shard.context.clone(), route, caller);

    let mut response = if let Some(preflight) = cors::preflight(&head) {
        exchange.respond_locally(Ok(preflight))
    } else {
        match found.and_then(|found| authorize(shard, peer, found, &mut head)) {
            Ok((Handler::Forward(how), _)) => exchange.forward(how, head, &mut upload).await,
            Ok((Handler::Local(route), variable)) => {
                let answer = local::answer(shard, route, &variable, &head, &mut upload);
                exchange.respond_locally(Box::pin(answer).await)
            }
            Err(error) => exchange.respond_locally(Err(error)),
        }
    };

    let headers = response.headers_mut();
    if let Some(client_id) = client_id {
        headers.insert(REQUEST_ID, client_id);
    }
    if let Some(origin) = origin {
        cors::add_headers(&config.serving.cors_allowed_origins, &origin, headers);
    }
    if upload.has_unread_bytes() || server.is_terminating() || server.replaced_at().is_some() {
        headers.insert(CONNECTION, HeaderValue::from_static("close"));
    }
    response
}

/// Checks that the caller may use the route now. Returns its handler and the path's variable part.
fn authorize(
    shard: &Shard,
    peer: IpAddr,
    found: Match,
    head: &mut Parts,
) -> Result<(Handler, String), Error> {
    let handler = found.handler();
    if let Some(level) = found.access_level() {
        auth::check(
            &shard.server.credentials.for_clients.load().keys,
            &shard.server.config.access.admin_allow,
            level,
            peer,
            &mut head.headers,
        )?;
    }
    if matches!(handler, Handler::Forward(_)) && shard.server.is_terminating() {
        return Err(Error::Unavailable("the proxy is shutting down".into()));
    }
    Ok((handler, found.variable))
}
