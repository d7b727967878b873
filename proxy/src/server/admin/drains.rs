//! Serves the routes that drain and undrain a worker.

use bytes::Bytes;
use hyper::{Response, StatusCode};
use serde_json::json;
use tracing::info;

use super::worker_api::{as_json, find, not_found};
use crate::{
    cluster::settings::DrainEnd,
    fleet::{AdminState, may_stop},
    respond,
    server::state::Server,
};

/// Without `until` or `move` in the query, only this daemon drains the worker. Asking again changes nothing,
/// so a script can repeat the request until `may_stop` is true.
pub(super) fn drain(server: &Server, url: &str, query: &str) -> Response<Bytes> {
    let (fleet, Some(view)) = (&server.fleet, find(server, url)) else {
        return not_found(url);
    };
    let worker = &view.worker;
    let mut options = form_urlencoded::parse(query.as_bytes());
    let until = options.clone().find(|(name, _)| name == "until");
    let moves = match options.find(|(name, _)| name == "move") {
        None => Ok(false),
        Some((_, value)) => value.parse().map_err(|_| "move must be true or false"),
    };
    let has_changed = match (until.as_ref().map(|(_, value)| &**value), moves) {
        (_, Err(problem)) => Err(problem),
        (None, Ok(false)) => match fleet
            .registry
            .set_admin_state(&worker.name, AdminState::Drained)
        {
            Ok(_) => Ok(false),
            Err(_) => return not_found(url),
        },
        (None | Some("restart"), Ok(moves)) => {
            fleet
                .settings
                .drain_everywhere(worker, DrainEnd::Restart, moves)
        }
        (Some("undrain"), Ok(moves)) => {
            fleet
                .settings
                .drain_everywhere(worker, DrainEnd::Undrain, moves)
        }
        (Some(_), _) => Err("until must be restart or undrain"),
    };
    match has_changed {
        Err(problem) => {
            return as_json(
                Err(format!("Worker {url} cannot be drained: {problem}")),
                "DRAIN_FAILED",
            );
        }
        Ok(true) => info!(
            "{} worker {} was drained at every daemon",
            worker.spec.role, worker.name
        ),
        Ok(false) => {}
    }
    let body = json!({
        "success": true, "message": format!("Worker {url} drained"),
        "load": worker.requests(), "may_stop": may_stop(fleet, worker),
        "resumes_streams": server.config.retries.resume_streams,
    });
    respond::json(StatusCode::OK, &body)
}

/// Ends both kinds of drain.
pub(super) fn undrain(server: &Server, url: &str) -> Response<Bytes> {
    let undrained = find(server, url).and_then(|view| {
        let worker = view.worker.name.clone();
        server
            .fleet
            .registry
            .set_admin_state(&worker, AdminState::Active)
            .ok()?;
        server.fleet.settings.undrain_everywhere(&worker).ok()
    });
    match undrained {
        Some(_) => as_json(Ok(format!("Worker {url} undrained")), ""),
        None => not_found(url),
    }
}
