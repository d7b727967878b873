//! Takes a request from its head to its route, whichever version of HTTP it came in.

use std::net::IpAddr;

use futures_util::future::LocalBoxFuture;
use hyper::{
    Response, Version,
    header::{CONNECTION, HeaderValue, ORIGIN},
    http::request::Parts,
};

use super::{
    Shard,
    auth::AccessLevel,
    cors, local,
    routes::{self, Handler},
};
use crate::{
    request::{Caller, ClientBody, REQUEST_ID, Request, Upload, answer_locally, forward, headers},
    util::hash,
};

pub(crate) const MAX_HEAD: usize = 64 << 10;

pub(crate) type Handling<'a> = LocalBoxFuture<'a, Response<ClientBody>>;

/// Who is at the two ends of a client's connection.
#[derive(Clone, Copy)]
pub(crate) struct Ends {
    pub peer: IpAddr,
    /// The proxy's own port.
    pub port: u16,
}

/// A router's routes, or a sidecar's. Start-up chooses one.
pub(crate) trait Routes: Send + Sync {
    /// The future is boxed, so that an idle connection does not keep the room for it.
    fn handle<'a>(
        &'a self,
        shard: &'a Shard,
        ends: Ends,
        request: hyper::Request<Upload>,
    ) -> Handling<'a>;
}

/// Does what is the same for all routes, around `respond`.
pub(crate) async fn handle(
    shard: &Shard,
    ends: Ends,
    request: hyper::Request<Upload>,
    respond: impl AsyncFnOnce(Caller, Parts, &mut Upload) -> Response<ClientBody>,
) -> Response<ClientBody> {
    let (head, mut upload) = request.into_parts();
    let is_http1 = head.version < Version::HTTP_2;
    let client_id = headers::copy_first_of(
        &shard.context().config.serving.request_id_headers,
        &head.headers,
    );
    let caller = Caller {
        peer: ends.peer,
        request_id: client_id.clone(),
    };

    let mut response = respond(caller, head, &mut upload).await;

    let headers = response.headers_mut();
    if let Some(client_id) = client_id {
        headers.insert(REQUEST_ID, client_id);
    }
    if is_http1 && (upload.has_unread_bytes() || shard.server.is_closing_connections()) {
        headers.insert(CONNECTION, HeaderValue::from_static("close"));
    }
    response
}

pub(crate) struct RouterRoutes;

impl Routes for RouterRoutes {
    fn handle<'a>(
        &'a self,
        shard: &'a Shard,
        ends: Ends,
        request: hyper::Request<Upload>,
    ) -> Handling<'a> {
        Box::pin(handle(
            shard,
            ends,
            request,
            async |caller, head, upload| {
                let origin = head.headers.get(ORIGIN).and_then(headers::copy);
                let mut response = respond(shard, caller, head, upload).await;
                if let Some(origin) = origin {
                    let allowed = &shard.server.config().serving.cors_allowed_origins;
                    cors::add_headers(allowed, &origin, response.headers_mut());
                }
                response
            },
        ))
    }
}

async fn respond(
    shard: &Shard,
    caller: Caller,
    mut head: Parts,
    upload: &mut Upload,
) -> Response<ClientBody> {
    let (server, peer) = (&shard.server, caller.peer);
    routes::strip_final_slash(&mut head.uri);
    let context = shard.context();
    let found = routes::find(
        &head.method,
        head.uri.path(),
        &context.config.routing.pass_route,
    );
    let route = found.as_ref().map_or("unknown", |found| found.route.name);
    let mut request = Request::begin(&context, shard.router_mode.clone(), route, caller);
    if let Some(preflight) = cors::preflight(&head) {
        return answer_locally(request, Ok(preflight));
    }
    let allowed = found.and_then(|found| {
        if let Some(mut needed) = found.access_level() {
            if needed == AccessLevel::Client
                && let Some(group) = head.headers.get(headers::GROUP)
            {
                (needed, request.group) = (
                    AccessLevel::AdminAndClient,
                    Some(hash::of(group.as_bytes())),
                );
            }
            request.tenant = server.authorize(&context.config, needed, peer, &mut head.headers)?;
        }
        let handler = found.handler();
        if matches!(handler, Handler::Forward(_)) {
            server.check_is_serving()?;
        }
        Ok((handler, found.variable))
    });
    match allowed {
        Ok((Handler::Forward(how), _)) => forward::forward(request, how, head, upload).await,
        Ok((Handler::Local(route), variable)) => {
            let answer = local::answer(shard, route, &variable, peer, &mut head, upload);
            let answer = Box::pin(answer).await;
            answer_locally(request, answer)
        }
        Err(error) => answer_locally(request, Err(error)),
    }
}
