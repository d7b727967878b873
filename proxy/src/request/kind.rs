//! The kinds of request that workers answer.

use crate::body::Api;

/// Which workers a route's requests are forwarded to.
#[derive(Clone)]
pub(crate) enum Forward {
    /// A request for generated text, which usually gets two legs.
    Generate(Api),
    AnyWorker,
    /// `/v1/models`, which may need several workers' lists.
    Models,
    OneEngine,
    /// Like `OneEngine`, but the body may be a multipart form instead of JSON.
    Form,
    /// Like `OneEngine`, for a route of `--pass-route`. The body and the answer may be of any kind.
    Passed,
    /// To a sidecar's decode worker, with no change to the request or to its answer.
    /// Only another sidecar's request `keeps_params`.
    Untouched {
        keeps_params: bool,
    },
    /// To the worker that stores the response with this id.
    Stored(String),
    All(Effect),
}

impl Forward {
    /// Whether the request has an engine compute something.
    pub fn uses_engine(&self) -> bool {
        matches!(
            self,
            Self::Generate(_) | Self::OneEngine | Self::Form | Self::Passed
        )
    }
}

/// What a request to every worker changes, among the things that the proxy keeps track of.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Effect {
    Nothing,
    Models,
    Caches,
    /// The same as `Caches`, through vllm-router's `/flush_cache`.
    FlushedCaches,
}
