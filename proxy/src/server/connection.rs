//! Takes a client from its connection to its request's route.
//!
//! This is where a request enters the proxy. [`accept`] gives each connection a task, [`serve`] runs
//! HTTP on it, and [`handle`] starts an [`Exchange`] for each request.

use std::{
    convert::Infallible, future::poll_fn, net::IpAddr, pin::Pin, rc::Rc, task::Poll, time::Duration,
};

use hyper::{
    Request, Response,
    body::Incoming,
    header::{CONNECTION, HeaderValue, ORIGIN},
    http::request::Parts,
    server::conn::http1,
    service::service_fn,
};
use hyper_util::rt::TokioIo;
use tokio::{
    io::{AsyncRead, copy, sink},
    net::{TcpListener, TcpStream},
    task::spawn_local,
    time::timeout,
};
use tokio_util::{either::Either, sync::CancellationToken};

use super::{
    auth,
    client_io::{Activity, ClientIo},
    cors, local,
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
    let activity = Rc::new(Activity::new());
    let service = service_fn(|request| {
        activity.request_began(server.exchanges.work.token());
        let response = handle(shard, peer, request);
        // Boxed, so that an idle connection or an open stream does not keep the room for it.
        Box::pin(async { Ok::<_, Infallible>(response.await.map(|body| activity.track(body))) })
    });
    let io = TokioIo::new(ClientIo::new(io, activity.clone()));
    let mut http = http1::Builder::new()
        .max_header_size(MAX_HEAD)
        .max_buf_size(MAX_BUFFER)
        // hyper then copies events into one buffer. All that are waiting leave in one write, and
        // the buffer that they were read into is free again before the next read.
        .writev(false)
        .header_read_timeout(None)
        .serve_connection(io, service);

    let mut timer = LazyTimer::default();
    let ended_in_order = poll_fn(|cx| match Pin::new(&mut http).poll(cx) {
        Poll::Ready(result) => Poll::Ready(result.err().is_none_or(|error| error.is_parse())),
        Poll::Pending => activity
            .poll_timeout(server, &mut timer, cx)
            .map(|()| false),
    });
    ended_in_order
        .await
        .then(|| http.into_parts().io.into_inner().io)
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
