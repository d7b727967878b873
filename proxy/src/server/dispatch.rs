//! Takes a request from its head to its route, whichever version of HTTP it came in.

use hyper::{
    Request, Response, Version,
    body::Incoming,
    header::{CONNECTION, HeaderValue, ORIGIN},
    http::request::Parts,
};

use super::{
    cors, local,
    routes::{self, Handler},
    shard::Shard,
};
use crate::{
    generation::Exchange,
    request::{Caller, ClientBody, REQUEST_ID, Upload},
    server::http::Ends,
};

pub(super) const MAX_HEAD: usize = 64 << 10;

/// Answers one request.
pub(super) async fn handle(
    shard: &Shard,
    ends: Ends,
    request: Request<Incoming>,
) -> Response<ClientBody> {
    let (server, config) = (&shard.server, &shard.server.config);
    let (head, body) = request.into_parts();
    let (mut upload, is_http1) = (Upload::new(body), head.version < Version::HTTP_2);
    // These values are copied, so that a stream does not keep hyper's read buffer alive through them.
    let copy = |name| HeaderValue::from_bytes(head.headers.get(name)?.as_bytes()).ok();
    let client_id = config.serving.request_id_headers.iter().find_map(copy);
    // Behind a sidecar, the worker's own CORS rules apply.
    let origin = copy(&ORIGIN).filter(|_| server.sidecar.is_none());
    let caller = Caller {
        peer: ends.peer,
        request_id: client_id.clone(),
    };

    let mut response = match &server.sidecar {
        None => respond(shard, caller, head, &mut upload).await,
        Some(state) => {
            Box::pin(crate::sidecar::respond(
                shard,
                state,
                ends.port,
                caller,
                head,
                &mut upload,
            ))
            .await
        }
    };

    let headers = response.headers_mut();
    if let Some(client_id) = client_id {
        headers.insert(REQUEST_ID, client_id);
    }
    if let Some(origin) = origin {
        cors::add_headers(&config.serving.cors_allowed_origins, &origin, headers);
    }
    if is_http1 && (upload.has_unread_bytes() || server.is_closing_connections()) {
        headers.insert(CONNECTION, HeaderValue::from_static("close"));
    }
    response
}

async fn respond(
    shard: &Shard,
    caller: Caller,
    mut head: Parts,
    upload: &mut Upload,
) -> Response<ClientBody> {
    let (server, peer) = (&shard.server, caller.peer);
    routes::strip_final_slash(&mut head.uri);
    let found = routes::find(
        &head.method,
        head.uri.path(),
        &server.config.routing.pass_route,
    );
    let route = found.as_ref().map_or("unknown", |found| found.route.name);
    let mut exchange = Exchange::begin(shard.context.clone(), route, caller);
    if let Some(preflight) = cors::preflight(&head) {
        return exchange.respond_locally(Ok(preflight));
    }
    let allowed = found.and_then(|found| {
        if let Some(needed) = found.access_level() {
            exchange.set_tenant(server.authorize(needed, peer, &mut head.headers)?);
        }
        let handler = found.handler();
        if matches!(handler, Handler::Forward(_)) {
            server.check_is_serving()?;
        }
        Ok((handler, found.variable))
    });
    match allowed {
        Ok((Handler::Forward(how), _)) => exchange.forward(how, head, upload).await,
        Ok((Handler::Local(route), variable)) => {
            let answer = local::answer(shard, route, &variable, peer, &mut head, upload);
            exchange.respond_locally(Box::pin(answer).await)
        }
        Err(error) => exchange.respond_locally(Err(error)),
    }
}
