//! Takes a request from its head to its route when the proxy is a sidecar. It then answers only
//! `GET /health` itself, and the decode worker gets whatever is not a request for generated text.

use std::{rc::Rc, sync::Arc};

use bytes::Bytes;
use hyper::{Method, Response, http::request::Parts};
use percent_encoding::percent_decode_str;

use super::{Sidecar, headers::GatewayHeaders, mode::SidecarMode};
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
        request: hyper::Request<Upload>,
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
    let peer = caller.peer;
    let mode = Rc::new(SidecarMode::new(&shard.server.config(), sidecar.flags()));
    let begin = |route| Request::begin(&shard.context(), mode.clone(), route, caller);
    let is_read = matches!(head.method, Method::GET | Method::HEAD);
    if is_read && head.uri.path() == "/health" {
        return answer_locally(begin("/health"), Ok(Response::new(Bytes::new())));
    }
    let named = GatewayHeaders::take(&mut head.headers, sidecar.flags().samples_prefill);
    let is_prefill_leg = named.prefill.is_none() && sidecar.is_another_sidecar(peer);
    // vLLM decodes a path before it routes by it.
    let path = percent_decode_str(head.uri.path()).decode_utf8_lossy();
    if path.contains(char::is_control) {
        let error = Error::BadRequest("the path has a control character".into());
        return answer_locally(begin(routes::PASSED.name), Err(error));
    }
    let how = how_to_forward(&head.method, &path, is_prefill_leg);
    let lacks = |api| {
        !shard
            .server
            .fleet
            .snapshot()
            .views()
            .iter()
            .any(|view| view.capabilities.serves(api))
    };
    let how = match how {
        Forward::Generate(api) if api.is_engines_own() && lacks(api) => Forward::Untouched {
            keeps_params: false,
        },
        how => how,
    };
    let (route, named) = match how {
        Forward::Generate(api) => (api.path(), named),
        _ => (routes::PASSED.name, GatewayHeaders::default()),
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

fn how_to_forward(method: &Method, path: &str, is_prefill_leg: bool) -> Forward {
    let is_post = method == Method::POST;
    match Api::ALL.into_iter().find(|api| api.path() == path) {
        Some(api) if is_post && !is_prefill_leg => Forward::Generate(api),
        None if is_post && ALSO_GENERATE.contains(&path) => Forward::Passed,
        _ => Forward::Untouched {
            keeps_params: is_prefill_leg,
        },
    }
}
