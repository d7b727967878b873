//! What is done with each route.

use hyper::Method;
use percent_encoding::percent_decode_str;

use super::auth::AccessLevel;
use crate::{body::Api, error::Error};

#[derive(Clone, Copy)]
pub(super) struct Route {
    /// The path, with `{id}` or `{url}` for the part that a client chooses. It labels metrics.
    pub name: &'static str,
    method: &'static str,
    pub treatment: Handler,
}

#[derive(Clone, Copy)]
pub(super) enum Handler {
    Probe(Probe),
    View(View),
    Edit(Edit),
    Forward(Forward),
    FinishSession,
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
pub(super) enum View {
    All,
    One,
    Urls,
    Loads,
}

#[derive(Clone, Copy)]
pub(super) enum Edit {
    Add,
    AddByQuery,
    Remove,
    RemoveByQuery,
    Drain,
    Undrain,
}

#[derive(Clone, Copy)]
pub(super) enum Forward {
    Generate(Api),
    AnyWorker,
    /// Only once requests can be served, as launchers poll it for that.
    Models,
    OneEngine,
    /// To one engine, with a multipart body that is not read.
    Upload,
    /// To the worker that stores the response.
    Stored,
    All(Effect),
}

/// What a request to every worker changes, of the things that the proxy keeps track of.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Effect {
    Nothing,
    Models,
    Caches,
    /// The same, in vllm-router's words.
    FlushedCaches,
}

impl Handler {
    /// Whatever changes workers or the fleet is for administrators.
    pub fn clearance(self) -> Option<AccessLevel> {
        match self {
            Self::Probe(_) | Self::Refuse(_) => None,
            Self::Edit(_) | Self::Forward(Forward::All(_)) => Some(AccessLevel::Admin),
            Self::View(_) | Self::Forward(_) | Self::FinishSession => Some(AccessLevel::Client),
        }
    }
}

const ANY_WORKER: Handler = Handler::Forward(Forward::AnyWorker);
const ONE_ENGINE: Handler = Handler::Forward(Forward::OneEngine);

const fn to_all(name: &'static str, effect: Effect) -> Route {
    post(name, Handler::Forward(Forward::All(effect)))
}

const fn get(name: &'static str, treatment: Handler) -> Route {
    Route {
        name,
        method: "GET",
        treatment,
    }
}

const fn post(name: &'static str, treatment: Handler) -> Route {
    Route {
        name,
        method: "POST",
        treatment,
    }
}

const fn generate(api: Api) -> Route {
    post(api.path(), Handler::Forward(Forward::Generate(api)))
}

/// The first that fits is taken. The busiest come first.
const ROUTES: &[Route] = &[
    generate(Api::Chat),
    generate(Api::Completions),
    generate(Api::Responses),
    generate(Api::Messages),
    generate(Api::Generate),
    get("/health", Handler::Probe(Probe::Health)),
    get("/liveness", Handler::Probe(Probe::Liveness)),
    get("/readiness", Handler::Probe(Probe::Readiness)),
    get("/health_generate", Handler::Probe(Probe::HealthGenerate)),
    get("/v1/models", Handler::Forward(Forward::Models)),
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
        Handler::Forward(Forward::Upload),
    ),
    post("/v1/audio/translations", Handler::Forward(Forward::Upload)),
    to_all("/start_profile", Effect::Nothing),
    to_all("/stop_profile", Effect::Nothing),
    to_all("/reset_prefix_cache", Effect::Caches),
    to_all("/v1/load_lora_adapter", Effect::Models),
    to_all("/v1/unload_lora_adapter", Effect::Models),
    post(
        "/cohere/v2/chat",
        Handler::Refuse("the Cohere API is not supported: use /v1/chat/completions"),
    ),
    post(
        "/invocations",
        Handler::Refuse("/invocations is not supported: call the API's own route"),
    ),
    to_all("/flush_cache", Effect::FlushedCaches),
    post("/finish_session", Handler::FinishSession),
    get("/v1/responses/{id}", Handler::Forward(Forward::Stored)),
    post(
        "/v1/responses/{id}/cancel",
        Handler::Forward(Forward::Stored),
    ),
    get("/workers", Handler::View(View::All)),
    get("/workers/{url}", Handler::View(View::One)),
    get("/list_workers", Handler::View(View::Urls)),
    get("/get_loads", Handler::View(View::Loads)),
    post("/workers", Handler::Edit(Edit::Add)),
    post("/add_worker", Handler::Edit(Edit::AddByQuery)),
    post("/remove_worker", Handler::Edit(Edit::RemoveByQuery)),
    post("/workers/{url}/drain", Handler::Edit(Edit::Drain)),
    post("/workers/{url}/undrain", Handler::Edit(Edit::Undrain)),
    Route {
        name: "/workers/{url}",
        method: "DELETE",
        treatment: Handler::Edit(Edit::Remove),
    },
];

pub(super) struct Match {
    pub route: Route,
    /// The part of the path that the client chose, decoded.
    pub variable: String,
}

impl Route {
    fn fit(&self, path: &str) -> Option<Match> {
        let variable = match self.name.split_once('{') {
            None => (self.name == path).then(String::new)?,
            Some((before, rest)) => {
                let (kind, after) = rest.split_once('}')?;
                let text = percent_decode_str(path.strip_prefix(before)?.strip_suffix(after)?)
                    .decode_utf8()
                    .ok()?;
                // An id is forwarded, and a slash in it would reach another of the worker's routes.
                (!text.is_empty() && (kind == "url" || !text.contains('/')))
                    .then(|| text.into_owned())?
            }
        };
        Some(Match {
            route: *self,
            variable,
        })
    }

    fn takes(&self, method: &Method) -> bool {
        method.as_str() == self.method
            || (method == Method::HEAD && matches!(self.treatment, Handler::Probe(_)))
    }
}

pub(super) fn find(method: &Method, path: &str) -> Result<Match, Error> {
    let fitting = || ROUTES.iter().filter_map(|route| route.fit(path));
    fitting()
        .find(|found| found.route.takes(method))
        .ok_or_else(|| {
            let methods: Vec<_> = fitting().map(|found| found.route.method).collect();
            if methods.is_empty() {
                Error::NotFound
            } else {
                Error::WrongMethod(methods.join(", "))
            }
        })
}
