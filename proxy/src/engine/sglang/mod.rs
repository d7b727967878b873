//! SGLang. Its HTTP wire is the same whether mori, Mooncake or NIXL moves the KV.
//!
//! Its KV events are not followed. A request in Messages has no member that they would repeat, so they could
//! not be tied to its prompt, and they would hide what the estimate knows.

pub(super) mod capabilities;
mod health;
mod leg;
mod loads;
mod rooms;
mod server_info;

use std::{borrow::Cow, sync::Arc};

use futures_util::{FutureExt, future::LocalBoxFuture};
use hyper::{HeaderMap, http::uri::PathAndQuery};

use super::{Engine, Identity, Leg, Prober, Reading};
use crate::{
    body::{Api, Chunks, JsonBody, Unresumable},
    config::{Config, HealthChecks},
    connector::Connector,
    fleet::Worker,
};

const ADMINISTRATIVE: &[&str] = &[
    "/abort_request",
    "/add_external_corpus",
    "/begin_weight_update",
    "/checkpoint",
    "/configure_logging",
    "/continue_generation",
    "/destroy_weights_update_group",
    "/dump_expert_distribution_record",
    "/end_weight_update",
    "/freeze_gc",
    "/get_hicache_l3_cache_layout",
    "/get_remote_instance_transfer_engine_info",
    "/get_server_info",
    "/get_weights_by_name",
    "/hicache",
    "/init_weights_send_group_for_remote_instance",
    "/init_weights_update_group",
    "/list_external_corpora",
    "/load_lora_adapter",
    "/load_lora_adapter_from_tensors",
    "/pause_generation",
    "/pd_role_switch",
    "/plugin_weight_update",
    "/release_memory_occupation",
    "/remote_instance_transfer_engine_info",
    "/remove_external_corpus",
    "/resume_memory_occupation",
    "/send_weights_to_remote_instance",
    "/server_info",
    "/set_internal_state",
    "/set_trace_level",
    "/slow_down",
    "/start_expert_distribution_record",
    "/stop_expert_distribution_record",
    "/unified-cache",
    "/unload_lora_adapter",
    "/update_weight_version",
    "/update_weights_from_disk",
    "/update_weights_from_distributed",
    "/update_weights_from_ipc",
    "/update_weights_from_tensor",
    "/weights_checker",
];

pub(super) struct Sglang;

impl Engine for Sglang {
    fn connector(&self, _: &Config) -> &'static dyn Connector {
        &rooms::Rooms
    }

    fn leg_body(&self, body: &JsonBody, leg: &Leg<'_>) -> Chunks {
        leg::body(body, leg)
    }

    fn other_body(&self, body: &JsonBody, cache_epoch: Option<u64>) -> Chunks {
        leg::other_body(body, cache_epoch)
    }

    fn leg_headers<'a>(&self, headers: &'a HeaderMap) -> Cow<'a, HeaderMap> {
        leg::headers(headers)
    }

    fn renamed_route(&self, path: &str) -> Option<&'static str> {
        match path {
            "/reset_prefix_cache" => Some("/flush_cache"),
            "/v1/load_lora_adapter" => Some("/load_lora_adapter"),
            "/v1/unload_lora_adapter" => Some("/unload_lora_adapter"),
            _ => None,
        }
    }

    fn administrative_routes(&self) -> &'static [&'static str] {
        ADMINISTRATIVE
    }

    fn obstacle_to_resuming(&self, api: Api, body: &JsonBody) -> Option<Unresumable> {
        leg::obstacle_to_resuming(api, body)
    }

    fn quicker_probe(&self, checks: &HealthChecks) -> Option<PathAndQuery> {
        health::quicker_probe(checks)
    }

    fn identify<'a>(
        &self,
        prober: &'a Prober,
        worker: &'a Arc<Worker>,
    ) -> LocalBoxFuture<'a, Identity> {
        server_info::identify(prober, worker).boxed_local()
    }

    fn read_load<'a>(
        &self,
        prober: &'a Prober,
        worker: &'a Arc<Worker>,
    ) -> LocalBoxFuture<'a, Option<Reading>> {
        loads::read(prober, worker).boxed_local()
    }

    fn watch<'a>(&self, prober: &'a Prober, worker: &'a Arc<Worker>) -> LocalBoxFuture<'a, ()> {
        health::keep_testing(prober, worker).boxed_local()
    }
}
