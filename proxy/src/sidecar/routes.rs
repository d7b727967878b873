//! Takes a request from its head to its route when the proxy is a sidecar. It then answers only
//! `GET /health` itself, and the decode worker gets whatever is not a request for generated text.

use std::{rc::Rc, sync::Arc};

use bytes::Bytes;
use hyper::{Method, Response, body::Incoming, http::request::Parts};
use percent_encoding::percent_decode_str;

use super::{choice::Sidecar, headers::GatewayHeaders, mode::SidecarMode};
use crate::{
    body::Api,
    error::Error,
    request::{Caller, ClientBody, Forward, Request, Upload, answer_locally, forward},
    server::{Ends, Handling, Routes, Shard, dispatch, routes},
};

/// vLLM reads transfer params on these routes too, so their bodies are checked like the others'.
const ALSO_GENERATE: [&str; 3] = [
    "/invocations",
    "/cohere/v2/chat",
    "/v1/chat/completions/batch",
];

pub(crate) struct SidecarRoutes(pub Arc<Sidecar>);

impl Routes for SidecarRoutes {
    /// It adds no CORS headers, since the worker's own rules apply.
    fn handle<'a>(
        &'a self,
        shard: &'a Shard,
        ends: Ends,
        request: hyper::Request<Incoming>,
    ) -> Handling<'a> {
        Box::pin(dispatch::handle(
            shard,
            ends,
            request,
            async move |caller, head, upload| {
                respond(shard, &self.0, ends.port, caller, head, upload).await
            },
        ))
    }
}

/// `port` is the one that the request came to.
async fn respond(
    shard: &Shard,
    sidecar: &Sidecar,
    port: u16,
    caller: Caller,
    mut head: Parts,
    upload: &mut Upload,
) -> Response<ClientBody> {
    let (peer, mode) = (
        caller.peer,
        Rc::new(SidecarMode::new(&shard.server.config, sidecar.flags())),
    );
    let begin = |route| Request::begin(&shard.context, mode.clone(), route, caller);
    let is_read = matches!(head.method, Method::GET | Method::HEAD);
    if is_read && head.uri.path() == "/health" {
        return answer_locally(begin("/health"), Ok(Response::new(Bytes::new())));
    }
    let named = GatewayHeaders::take(&mut head.headers, sidecar.flags().samples_prefill);
    let is_prefill_leg = !named.names_prefill() && sidecar.is_another_sidecar(peer);
    // vLLM decodes a path before it routes by it.
    let path = percent_decode_str(head.uri.path()).decode_utf8_lossy();
    if path.contains(char::is_control) {
        let error = Error::BadRequest("the path has a control character".into());
        return answer_locally(begin(routes::PASSED.name), Err(error));
    }
    let (route, how, named) = match route_of(&head.method, &path) {
        Some(Forward::Generate(api)) if !is_prefill_leg => {
            (api.path(), Forward::Generate(api), named)
        }
        Some(Forward::Passed) => (
            routes::PASSED.name,
            Forward::Passed,
            GatewayHeaders::default(),
        ),
        _ => (
            routes::PASSED.name,
            Forward::Untouched {
                keeps_params: is_prefill_leg,
            },
            GatewayHeaders::default(),
        ),
    };
    let request = begin(route);
    let choice = async {
        shard.server.check_is_serving()?;
        sidecar.choose(named, port).await
    };
    match choice.await {
        Ok(choice) => {
            mode.choice.get_or_init(|| choice);
            forward::forward(request, how, head, upload).await
        }
        Err(error) => answer_locally(request, Err(error)),
    }
}

/// `None` unless the route generates text.
fn route_of(method: &Method, path: &str) -> Option<Forward> {
    match Api::ALL.into_iter().find(|api| api.path() == path) {
        _ if method != Method::POST => None,
        Some(api) => Some(Forward::Generate(api)),
        None => ALSO_GENERATE.contains(&path).then_some(Forward::Passed),
    }
}
