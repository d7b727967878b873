//! The trait that each engine implements.

use std::{borrow::Cow, rc::Rc, sync::Arc};

use futures_util::{
    FutureExt,
    future::{LocalBoxFuture, ready},
};
use hyper::{HeaderMap, http::uri::PathAndQuery};

use crate::{
    body::{Api, Changes, Chunks, JsonBody, Output, Unresumable},
    config::{Config, EventSource, HealthChecks},
    connector::Connector,
    fleet::{CacheConfig, Fleet, LoadReport, OwnedRanks, ProcessReading, Sequences, Slot, Worker},
    upstream::Upstream,
};

/// The methods that take a worker ask it something, and run on the control thread.
pub(crate) trait Engine: Sync {
    fn connector(&self, config: &Config) -> &'static dyn Connector;

    /// The body of a leg that generates text. It must lack whatever a client could steer a transfer with.
    fn leg_body(&self, body: &JsonBody, leg: &Leg<'_>) -> Chunks;

    /// The same for any other JSON body.
    fn other_body(&self, body: &JsonBody, cache_epoch: Option<u64>) -> Chunks;

    /// The same for a client's headers.
    fn leg_headers<'a>(&self, headers: &'a HeaderMap) -> Cow<'a, HeaderMap> {
        Cow::Borrowed(headers)
    }

    /// Its own name for one of the routes that go to every worker, if it has another.
    fn renamed_route(&self, _path: &str) -> Option<&'static str> {
        None
    }

    /// Its routes that change it or show its settings, and that the proxy has no route for.
    fn administrative_routes(&self) -> &'static [&'static str];

    /// Why it could not go on with this stream, beyond what holds for every engine.
    fn obstacle_to_resuming(&self, _api: Api, _body: &JsonBody) -> Option<Unresumable> {
        None
    }

    /// A route to probe in the place of the configured one.
    fn quicker_probe(&self, _checks: &HealthChecks) -> Option<PathAndQuery> {
        None
    }

    /// If the worker runs this engine, also tells the fleet what the answer says about it.
    fn identify<'a>(
        &self,
        prober: &'a Prober,
        worker: &'a Arc<Worker>,
    ) -> LocalBoxFuture<'a, Identity>;

    /// `None` if asking again might get an answer.
    fn read_load<'a>(
        &self,
        prober: &'a Prober,
        worker: &'a Arc<Worker>,
    ) -> LocalBoxFuture<'a, Option<Reading>>;

    /// Without an answer, the state stays as it was `before`.
    fn sleep_state<'a>(
        &self,
        _prober: &'a Prober,
        _worker: &'a Arc<Worker>,
        _before: SleepState,
    ) -> LocalBoxFuture<'a, SleepState> {
        ready(SleepState::CannotSleep).boxed_local()
    }

    /// Runs beside the probes, for as long as the worker is in the fleet.
    fn watch<'a>(&self, _prober: &'a Prober, _worker: &'a Arc<Worker>) -> LocalBoxFuture<'a, ()> {
        ready(()).boxed_local()
    }

    /// Where each rank publishes KV events that repeat a leg's tag. `None` if asking again might get an answer.
    fn event_sources<'a>(
        &self,
        _config: &'a Config,
        _upstream: &'a Upstream,
        _worker: &'a Arc<Worker>,
    ) -> LocalBoxFuture<'a, Option<Vec<Option<EventSource>>>> {
        ready(Some(Vec::new())).boxed_local()
    }
}

pub(crate) struct Leg<'a> {
    pub to: &'a Slot,
    pub id: &'a str,
    pub api: Api,
    pub output: Output,
    pub changes: Changes<'a>,
}

/// What every question to a worker needs.
#[derive(Clone)]
pub(crate) struct Prober {
    pub fleet: Arc<Fleet>,
    pub upstream: Rc<Upstream>,
}

impl Prober {
    pub fn checks(&self) -> HealthChecks {
        self.fleet.config().health.clone()
    }
}

pub(crate) enum Identity {
    /// Asking again might get an answer.
    Unanswered,
    OtherEngine,
    ThisEngine {
        /// Its DP ranks, if the engine says.
        ranks: Option<u16>,
        /// False if it is to be asked again.
        is_complete: bool,
    },
}

#[derive(Default)]
pub(crate) struct Reading {
    pub ranks: Vec<LoadReport>,
    /// One for each rank, or none if the limit on sequences cannot or need not be found from them.
    pub sequences: Vec<Sequences>,
    pub process: ProcessReading,
    /// The tokens that all its engines have generated, if it says.
    pub generated: Option<u64>,
    pub cache: Option<CacheConfig>,
    pub owned_ranks: Option<OwnedRanks>,
    pub bytes_read: usize,
}

/// An engine that has been put to sleep still passes its health check.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(crate) enum SleepState {
    #[default]
    Awake,
    Asleep,
    /// It is not asked again.
    CannotSleep,
}
