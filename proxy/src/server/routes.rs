//! The table of routes. It says who answers each one, and who may call it.

use hyper::{Method, Uri, http::uri::PathAndQuery};
use percent_encoding::percent_decode_str;

use super::{auth::AccessLevel, passed};
use crate::{
    body::Api,
    error::Error,
    request::{Effect, Forward},
};

pub(crate) struct Route {
    /// The path, with `{id}` or `{url}` for the part that a client chooses. It labels metrics.
    pub name: &'static str,
    method: &'static str,
    handler: Handler,
}

#[derive(Clone)]
pub(super) enum Handler {
    /// Workers answer.
    Forward(Forward),
    /// The proxy answers.
    Local(Local),
}

#[derive(Clone, Copy)]
pub(super) enum Local {
    Probe(Probe),
    View(Listing),
    Edit(AdminRoute),
    FinishSession,
    /// Answers 501 with this reason.
    Unsupported(&'static str),
}

#[derive(Clone, Copy)]
pub(super) enum Probe {
    Liveness,
    Health,
    Readiness,
    HealthGenerate,
}

#[derive(Clone, Copy)]
pub(super) enum Listing {
    All,
    One,
    Urls,
    Loads,
    Groups,
}

#[derive(Clone, Copy)]
pub(super) enum AdminRoute {
    Add,
    AddByQuery,
    Remove,
    RemoveByQuery,
    Drain,
    Undrain,
    Change,
    WeighGroups,
}

const ANY_WORKER: Handler = Handler::Forward(Forward::AnyWorker);
const ONE_ENGINE: Handler = Handler::Forward(Forward::OneEngine);
const FORM: Handler = Handler::Forward(Forward::Form);
/// [`Match::handler`] fills in the id.
const STORED: Handler = Handler::Forward(Forward::Stored(String::new()));

const fn probe(probe: Probe) -> Handler {
    Handler::Local(Local::Probe(probe))
}

const fn view(view: Listing) -> Handler {
    Handler::Local(Local::View(view))
}

const fn edit(edit: AdminRoute) -> Handler {
    Handler::Local(Local::Edit(edit))
}

const fn to_all(name: &'static str, effect: Effect) -> Route {
    post(name, Handler::Forward(Forward::All(effect)))
}

const fn route(method: &'static str, name: &'static str, handler: Handler) -> Route {
    Route {
        name,
        method,
        handler,
    }
}

const fn get(name: &'static str, handler: Handler) -> Route {
    route("GET", name, handler)
}

const fn post(name: &'static str, handler: Handler) -> Route {
    route("POST", name, handler)
}

const fn generate(api: Api) -> Route {
    post(api.path(), Handler::Forward(Forward::Generate(api)))
}

/// The first route that matches is taken, so the busiest come first.
static ROUTES: &[Route] = &[
    generate(Api::Chat),
    generate(Api::Completions),
    generate(Api::Responses),
    generate(Api::Messages),
    generate(Api::Generate),
    get("/health", probe(Probe::Health)),
    get("/liveness", probe(Probe::Liveness)),
    get("/readiness", probe(Probe::Readiness)),
    get("/health_generate", probe(Probe::HealthGenerate)),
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
    post("/generative_scoring", ONE_ENGINE),
    post("/v1/decisions", ONE_ENGINE),
    post("/v1/systemone", ONE_ENGINE),
    post("/v1/audio/transcriptions", FORM),
    post("/v1/audio/translations", FORM),
    to_all("/start_profile", Effect::Nothing),
    to_all("/stop_profile", Effect::Nothing),
    to_all("/reset_prefix_cache", Effect::Caches),
    to_all("/v1/load_lora_adapter", Effect::Models),
    to_all("/v1/unload_lora_adapter", Effect::Models),
    post(
        "/cohere/v2/chat",
        Handler::Local(Local::Unsupported(
            "the Cohere API is not supported: use /v1/chat/completions",
        )),
    ),
    post(
        "/invocations",
        Handler::Local(Local::Unsupported(
            "/invocations is not supported: call the API's own route",
        )),
    ),
    to_all("/flush_cache", Effect::FlushedCaches),
    post("/finish_session", Handler::Local(Local::FinishSession)),
    get("/v1/responses/{id}", STORED),
    post("/v1/responses/{id}/cancel", STORED),
    get("/workers", view(Listing::All)),
    get("/workers/{url}", view(Listing::One)),
    get("/list_workers", view(Listing::Urls)),
    get("/get_loads", view(Listing::Loads)),
    post("/workers", edit(AdminRoute::Add)),
    post("/add_worker", edit(AdminRoute::AddByQuery)),
    post("/remove_worker", edit(AdminRoute::RemoveByQuery)),
    post("/workers/{url}/drain", edit(AdminRoute::Drain)),
    post("/workers/{url}/undrain", edit(AdminRoute::Undrain)),
    route("DELETE", "/workers/{url}", edit(AdminRoute::Remove)),
    route("PATCH", "/workers/{url}", edit(AdminRoute::Change)),
    get("/groups", view(Listing::Groups)),
    route("PUT", "/groups", edit(AdminRoute::WeighGroups)),
];

/// One engine has these. A plugin may give another a route of the same name, so `--pass-route` comes first.
static UNLESS_PASSED: &[Route] = &[
    generate(Api::NativeGenerate),
    get("/model_info", ANY_WORKER),
    get("/get_model_info", ANY_WORKER),
];

/// Stands for every path that `--pass-route` covers, so that no client's text becomes a label.
pub(crate) static PASSED: Route = Route {
    name: "passed",
    method: "GET, HEAD, POST, PUT, PATCH, DELETE, OPTIONS",
    handler: Handler::Forward(Forward::Passed),
};

pub(super) struct Match {
    pub route: &'static Route,
    /// The part of the path that the client chose, decoded.
    pub variable: String,
}

impl Match {
    /// `None` needs no key. Whatever changes workers or the fleet is for administrators.
    pub fn access_level(&self) -> Option<AccessLevel> {
        match self.route.handler {
            Handler::Forward(Forward::Passed) => Some(passed::access_level(&self.variable)),
            Handler::Local(Local::Probe(_) | Local::Unsupported(_)) => None,
            Handler::Local(Local::Edit(_)) | Handler::Forward(Forward::All(_)) => {
                Some(AccessLevel::Admin)
            }
            Handler::Local(Local::View(_)) => Some(AccessLevel::Fleet),
            Handler::Local(Local::FinishSession) | Handler::Forward(_) => Some(AccessLevel::Client),
        }
    }

    pub fn handler(&self) -> Handler {
        match &self.route.handler {
            Handler::Forward(Forward::Stored(_)) => {
                Handler::Forward(Forward::Stored(self.variable.clone()))
            }
            handler => handler.clone(),
        }
    }
}

impl Route {
    fn fit(&'static self, path: &str) -> Option<Match> {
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
            route: self,
            variable,
        })
    }

    fn takes(&self, method: &Method) -> bool {
        method.as_str() == self.method
            || (method == Method::HEAD && matches!(self.handler, Handler::Local(Local::Probe(_))))
    }
}

/// Removes a final slash from the path. Workers must not see it either, as vLLM would answer with
/// a redirect to its own address.
pub(super) fn strip_final_slash(uri: &mut Uri) {
    let Some(path) = uri.path().strip_suffix('/').filter(|path| !path.is_empty()) else {
        return;
    };
    let target = match uri.query() {
        Some(query) => format!("{path}?{query}"),
        None => path.to_owned(),
    };
    if let Ok(stripped) = target.parse() {
        *uri = stripped;
    }
}

/// The proxy's own routes come before `pass_prefixes`, however their paths are written.
pub(super) fn find(
    method: &Method,
    path: &str,
    pass_prefixes: &[PathAndQuery],
) -> Result<Match, Error> {
    let is_not_passed = |_: &&Route| passed::covered_path(pass_prefixes, path).is_none();
    let routes = || {
        ROUTES
            .iter()
            .chain(UNLESS_PASSED.iter().filter(is_not_passed))
    };
    let fitting = || routes().filter_map(|route| route.fit(path));
    if let Some(found) = fitting().find(|found| found.route.takes(method)) {
        return Ok(found);
    }
    let methods: Vec<_> = fitting().map(|found| found.route.method).collect();
    if !methods.is_empty() {
        return Err(Error::WrongMethod(methods.join(", ")));
    }
    let variable = passed::covered_path(pass_prefixes, path)
        .filter(|path| ROUTES.iter().all(|route| route.fit(path).is_none()))
        .ok_or(Error::NotFound)?;
    let route = &PASSED;
    if !route.method.split(", ").any(|name| name == method.as_str()) {
        return Err(Error::WrongMethod(route.method.into()));
    }
    Ok(Match { route, variable })
}
