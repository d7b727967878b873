//! vLLM, with a file for each of its KV connectors.

pub(super) mod capabilities;
mod event_sources;
mod excerpt;
pub(crate) mod leg;
mod metrics;
pub(crate) mod mooncake;
mod moriio;
mod nixl;
mod nixl_or_read;
mod sidecar_write;
mod sleep;
mod version;

use std::sync::Arc;

use futures_util::{FutureExt, future::LocalBoxFuture};

use super::{Engine, Identity, Leg, Prober, Reading, SleepState};
use crate::{
    body::{Chunks, JsonBody},
    config::{Config, ConnectorName, EventSource},
    connector::Connector,
    fleet::Worker,
    upstream::Upstream,
};

const ADMINISTRATIVE: [&str; 21] = [
    "/abort_requests",
    "/checkpoint",
    "/collective_rpc",
    "/finish_weight_update",
    "/init_weight_transfer_engine",
    "/pause",
    "/release_kv_cache_memory",
    "/reset_encoder_cache",
    "/reset_mm_cache",
    "/resume",
    "/scale_elastic_ep",
    "/server_info",
    "/shutdown_weight_transfer_engine",
    "/sleep",
    "/start_draft_weight_update",
    "/start_weight_update",
    "/update_weight_version",
    "/update_weights",
    "/v1/fault_tolerance",
    "/wake_up",
    "/weight_checker",
];

pub(super) struct Vllm;

impl Engine for Vllm {
    fn connector(&self, config: &Config) -> &'static dyn Connector {
        match (config.workers.kv_connector, config.sidecar.is_some()) {
            (ConnectorName::Mooncake, _) => &mooncake::Mooncake,
            (ConnectorName::Moriio, false) => &moriio::Moriio,
            (ConnectorName::Moriio, true) => &sidecar_write::SidecarWrite,
            (_, false) => &nixl::Nixl,
            (_, true) => &nixl_or_read::NixlOrRead,
        }
    }

    fn leg_body(&self, body: &JsonBody, leg: &Leg<'_>) -> Chunks {
        leg::body(body, leg.api, leg.output, leg.changes)
    }

    fn other_body(&self, body: &JsonBody, cache_epoch: Option<u64>) -> Chunks {
        leg::other_body(body, cache_epoch)
    }

    fn administrative_routes(&self) -> &'static [&'static str] {
        &ADMINISTRATIVE
    }

    fn identify<'a>(
        &self,
        prober: &'a Prober,
        worker: &'a Arc<Worker>,
    ) -> LocalBoxFuture<'a, Identity> {
        version::identify(prober, worker).boxed_local()
    }

    fn read_load<'a>(
        &self,
        prober: &'a Prober,
        worker: &'a Arc<Worker>,
    ) -> LocalBoxFuture<'a, Option<Reading>> {
        metrics::read(prober, worker).boxed_local()
    }

    fn sleep_state<'a>(
        &self,
        prober: &'a Prober,
        worker: &'a Arc<Worker>,
        before: SleepState,
    ) -> LocalBoxFuture<'a, SleepState> {
        sleep::ask(prober, worker, before).boxed_local()
    }

    fn event_sources<'a>(
        &self,
        config: &'a Config,
        upstream: &'a Upstream,
        worker: &'a Arc<Worker>,
    ) -> LocalBoxFuture<'a, Option<Vec<Option<EventSource>>>> {
        event_sources::find(config, upstream, worker).boxed_local()
    }
}
