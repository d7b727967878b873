//! Takes a request from its head to its route when the proxy is a sidecar. It then answers only
//! `GET /health` itself, and the decode worker gets whatever is not a request for generated text.

use bytes::Bytes;
use hyper::{Method, Response, http::request::Parts};
use percent_encoding::percent_decode_str;

use super::{choice::Sidecar, headers::GatewayHeaders};
use crate::{
    body::Api,
    error::Error,
    generation::Exchange,
    request::{Caller, ClientBody, Forward, Upload},
    server::{Shard, routes},
};

/// vLLM reads transfer params on these routes too, so their bodies are checked like the others'.
const ALSO_GENERATE: [&str; 3] = [
    "/invocations",
    "/cohere/v2/chat",
    "/v1/chat/completions/batch",
];

/// `port` is the one that the request came to.
pub(crate) async fn respond(
    shard: &Shard,
    sidecar: &Sidecar,
    port: u16,
    caller: Caller,
    mut head: Parts,
    upload: &mut Upload,
) -> Response<ClientBody> {
    let peer = caller.peer;
    let begin = |route| Exchange::begin(shard.context.clone(), route, caller);
    let is_read = matches!(head.method, Method::GET | Method::HEAD);
    if is_read && head.uri.path() == "/health" {
        return begin("/health").respond_locally(Ok(Response::new(Bytes::new())));
    }
    let named = GatewayHeaders::take(&mut head.headers, sidecar.flags().samples_prefill);
    let is_prefill_leg = !named.names_prefill() && sidecar.is_another_sidecar(peer);
    // vLLM decodes a path before it routes by it.
    let path = percent_decode_str(head.uri.path()).decode_utf8_lossy();
    if path.contains(char::is_control) {
        let error = Error::BadRequest("the path has a control character".into());
        return begin(routes::PASSED.name).respond_locally(Err(error));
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
    let mut exchange = begin(route);
    let choice = async {
        shard.server.check_is_serving()?;
        sidecar.choose(named, port).await
    };
    match choice.await {
        Ok(choice) => {
            exchange.follow(choice);
            exchange.forward(how, head, upload).await
        }
        Err(error) => exchange.respond_locally(Err(error)),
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
