//! What is done with each route.

use hyper::Method;

use crate::{body::Api, error::Error, handoff::Audience};

#[derive(Clone, Copy)]
pub(super) struct Route {
    /// The path, with any part that a client chooses left out. It labels metrics.
    pub name: &'static str,
    pub method: &'static str,
    pub treatment: Treatment,
}

#[derive(Clone, Copy)]
pub(super) enum Treatment {
    /// Answered here, with no key needed.
    Probe(Probe),
    ListWorkers,
    Forward(Forward),
    Refuse(&'static str),
}

#[derive(Clone, Copy)]
pub(super) enum Probe {
    Liveness,
    Health,
    Readiness,
    HealthGenerate,
}

#[derive(Clone, Copy)]
pub(super) enum Forward {
    Generate(Api),
    One(Audience),
    /// To one worker, with a multipart body that is not read.
    Upload,
    /// To the worker that stores the response.
    Stored,
    /// To every worker. These change workers, so they are for administrators.
    All,
}

const ANY_WORKER: Treatment = Treatment::Forward(Forward::One(Audience::AnyWorker));
const ONE_ENGINE: Treatment = Treatment::Forward(Forward::One(Audience::DecodeAlone("this route")));
const ALL: Treatment = Treatment::Forward(Forward::All);

const fn generate(api: Api) -> Treatment {
    Treatment::Forward(Forward::Generate(api))
}

const fn get(name: &'static str, treatment: Treatment) -> Route {
    Route {
        name,
        method: "GET",
        treatment,
    }
}

const fn post(name: &'static str, treatment: Treatment) -> Route {
    Route {
        name,
        method: "POST",
        treatment,
    }
}

const STORED: Route = get("/v1/responses/{id}", Treatment::Forward(Forward::Stored));
const CANCEL: Route = post(
    "/v1/responses/{id}/cancel",
    Treatment::Forward(Forward::Stored),
);

/// The busiest come first.
const ROUTES: &[Route] = &[
    post("/v1/chat/completions", generate(Api::Chat)),
    post("/v1/completions", generate(Api::Completions)),
    post("/v1/responses", generate(Api::Responses)),
    post("/v1/messages", generate(Api::Messages)),
    post("/inference/v1/generate", generate(Api::Generate)),
    get("/health", Treatment::Probe(Probe::Health)),
    get("/liveness", Treatment::Probe(Probe::Liveness)),
    get("/readiness", Treatment::Probe(Probe::Readiness)),
    get("/health_generate", Treatment::Probe(Probe::HealthGenerate)),
    get("/workers", Treatment::ListWorkers),
    get("/v1/models", ANY_WORKER),
    get("/version", ANY_WORKER),
    get("/tokenizer_info", ANY_WORKER),
    post("/tokenize", ANY_WORKER),
    post("/detokenize", ANY_WORKER),
    post("/v1/messages/count_tokens", ANY_WORKER),
    post("/v1/chat/completions/render", ANY_WORKER),
    post("/v1/completions/render", ANY_WORKER),
    post("/v1/messages/render", ANY_WORKER),
    post("/v1/responses/render", ANY_WORKER),
    post("/v1/chat/completions/derender", ANY_WORKER),
    post("/v1/completions/derender", ANY_WORKER),
    post("/v1/chat/completions/batch", ONE_ENGINE),
    post("/v1/embeddings", ONE_ENGINE),
    post("/v2/embed", ONE_ENGINE),
    post("/pooling", ONE_ENGINE),
    post("/classify", ONE_ENGINE),
    post("/score", ONE_ENGINE),
    post("/v1/score", ONE_ENGINE),
    post("/rerank", ONE_ENGINE),
    post("/v1/rerank", ONE_ENGINE),
    post("/v2/rerank", ONE_ENGINE),
    post(
        "/v1/audio/transcriptions",
        Treatment::Forward(Forward::Upload),
    ),
    post(
        "/v1/audio/translations",
        Treatment::Forward(Forward::Upload),
    ),
    post("/start_profile", ALL),
    post("/stop_profile", ALL),
    post("/reset_prefix_cache", ALL),
    post("/v1/load_lora_adapter", ALL),
    post("/v1/unload_lora_adapter", ALL),
    post(
        "/cohere/v2/chat",
        Treatment::Refuse("the Cohere API is not supported: use /v1/chat/completions"),
    ),
    post(
        "/invocations",
        Treatment::Refuse("/invocations is not supported: call the API's own route"),
    ),
];

pub(super) fn find(path: &str) -> Option<Route> {
    if let Some(route) = ROUTES.iter().find(|route| route.name == path) {
        return Some(*route);
    }
    let rest = path.strip_prefix("/v1/responses/")?;
    let (id, route) = rest
        .strip_suffix("/cancel")
        .map_or((rest, STORED), |id| (id, CANCEL));
    // An escaped slash becomes a real one on the worker, and would reach another of its routes.
    let is_one_segment =
        !id.is_empty() && !id.contains('/') && !id.to_ascii_lowercase().contains("%2f");
    is_one_segment.then_some(route)
}

impl Route {
    pub fn check_method(&self, method: &Method) -> Result<(), Error> {
        let head_of_a_probe =
            method == Method::HEAD && matches!(self.treatment, Treatment::Probe(_));
        match method.as_str() == self.method || head_of_a_probe {
            true => Ok(()),
            false => Err(Error::WrongMethod(self.method)),
        }
    }
}
