//! What the routes of the worker API have in common: finding a worker by its URL, and the answers'
//! shapes, which are vllm-router's.

use std::sync::Arc;

use bytes::Bytes;
use hyper::{Response, StatusCode};
use serde_json::json;

use crate::{
    fleet::{Fleet, WorkerView},
    net::Endpoint,
    respond,
};

pub(super) fn failure(status: StatusCode, error: &str, code: &str) -> Response<Bytes> {
    respond::json(status, &json!({"error": error, "code": code}))
}

pub(super) fn success(message: &str) -> Response<Bytes> {
    let body = json!({"success": true, "message": message});
    respond::json(StatusCode::OK, &body)
}

pub(super) fn not_found(url: &str) -> Response<Bytes> {
    let error = format!("Worker {url} not found");
    failure(StatusCode::NOT_FOUND, &error, "WORKER_NOT_FOUND")
}

/// Returns the name that the fleet knows a worker by. A rank after the URL, as `/workers`
/// lists it, is ignored.
pub(super) fn name_of(url: &str) -> Result<String, String> {
    let without_rank = url
        .rsplit_once('@')
        .filter(|(_, rank)| rank.parse::<u16>().is_ok())
        .map_or(url, |(url, _)| url);
    parse(without_rank, false).map(|endpoint| endpoint.to_string())
}

pub(super) fn find(fleet: &Fleet, url: &str) -> Option<Arc<WorkerView>> {
    let (name, snapshot) = (name_of(url).ok()?, fleet.snapshot());
    let mut views = snapshot.views().iter();
    views.find(|view| view.worker.name == name).cloned()
}

pub(super) fn parse(url: &str, tls: bool) -> Result<Endpoint, String> {
    Endpoint::from_url_or_address(url, tls).map_err(|problem| format!("The URL {problem}"))
}
