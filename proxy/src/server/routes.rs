//! What is done with each route.

use hyper::Method;
use percent_encoding::percent_decode_str;

use super::auth::Clearance;
use crate::{body::Api, error::Error};

#[derive(Clone, Copy)]
pub(super) struct Route {
    /// The path, with `{id}` or `{url}` for the part that a client chooses. It labels metrics.
    pub name: &'static str,
    method: &'static str,
    pub treatment: Treatment,
}

#[derive(Clone, Copy)]
pub(super) enum Treatment {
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

impl Treatment {
    /// Whatever changes workers or the fleet is for administrators.
    pub fn clearance(self) -> Option<Clearance> {
        match self {
            Self::Probe(_) | Self::Refuse(_) => None,
            Self::Edit(_) | Self::Forward(Forward::All(_)) => Some(Clearance::Admin),
            Self::View(_) | Self::Forward(_) | Self::FinishSession => Some(Clearance::Client),
        }
    }
}

const ANY_WORKER: Treatment = Treatment::Forward(Forward::AnyWorker);
const ONE_ENGINE: Treatment = Treatment::Forward(Forward::OneEngine);

const fn to_all(name: &'static str, effect: Effect) -> Route {
    post(name, Treatment::Forward(Forward::All(effect)))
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

const fn generate(api: Api) -> Route {
    post(api.path(), Treatment::Forward(Forward::Generate(api)))
}

/// The first that fits is taken. The busiest come first.
const ROUTES: &[Route] = &[
    generate(Api::Chat),
    generate(Api::Completions),
    generate(Api::Responses),
    generate(Api::Messages),
    generate(Api::Generate),
    get("/health", Treatment::Probe(Probe::Health)),
    get("/liveness", Treatment::Probe(Probe::Liveness)),
    get("/readiness", Treatment::Probe(Probe::Readiness)),
    get("/health_generate", Treatment::Probe(Probe::HealthGenerate)),
    get("/v1/models", Treatment::Forward(Forward::Models)),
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
    to_all("/start_profile", Effect::Nothing),
    to_all("/stop_profile", Effect::Nothing),
    to_all("/reset_prefix_cache", Effect::Caches),
    to_all("/v1/load_lora_adapter", Effect::Models),
    to_all("/v1/unload_lora_adapter", Effect::Models),
    post(
        "/cohere/v2/chat",
        Treatment::Refuse("the Cohere API is not supported: use /v1/chat/completions"),
    ),
    post(
        "/invocations",
        Treatment::Refuse("/invocations is not supported: call the API's own route"),
    ),
    to_all("/flush_cache", Effect::FlushedCaches),
    post("/finish_session", Treatment::FinishSession),
    get("/v1/responses/{id}", Treatment::Forward(Forward::Stored)),
    post(
        "/v1/responses/{id}/cancel",
        Treatment::Forward(Forward::Stored),
    ),
    get("/workers", Treatment::View(View::All)),
    get("/workers/{url}", Treatment::View(View::One)),
    get("/list_workers", Treatment::View(View::Urls)),
    get("/get_loads", Treatment::View(View::Loads)),
    post("/workers", Treatment::Edit(Edit::Add)),
    post("/add_worker", Treatment::Edit(Edit::AddByQuery)),
    post("/remove_worker", Treatment::Edit(Edit::RemoveByQuery)),
    post("/workers/{url}/drain", Treatment::Edit(Edit::Drain)),
    post("/workers/{url}/undrain", Treatment::Edit(Edit::Undrain)),
    Route {
        name: "/workers/{url}",
        method: "DELETE",
        treatment: Treatment::Edit(Edit::Remove),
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
            || (method == Method::HEAD && matches!(self.treatment, Treatment::Probe(_)))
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
