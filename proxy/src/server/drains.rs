//! Serves the routes that drain and undrain a worker.

use bytes::Bytes;
use hyper::{Response, StatusCode};
use serde_json::json;
use tracing::info;

use super::{
    state::Server,
    worker_api::{as_json, find, not_found},
};
use crate::{
    fleet::{AdminState, DrainEnd, Setting},
    respond,
};

/// Without `until` in the query, only this daemon drains the worker. Asking again changes nothing,
/// so a script can repeat the request until `may_stop` is true.
pub(super) fn drain(server: &Server, url: &str, query: &str) -> Response<Bytes> {
    let (fleet, Some(member)) = (&server.fleet, find(server, url)) else {
        return not_found(url);
    };
    let (worker, until) = (
        &member.worker,
        form_urlencoded::parse(query.as_bytes()).find(|(key, _)| key == "until"),
    );
    let drain_everywhere = |until| {
        fleet.change_setting(Setting::Drain {
            worker: worker.name.clone(),
            until: Some(until),
        })
    };
    let has_changed = match until.as_ref().map(|(_, value)| &**value) {
        None if fleet
            .set_admin_state(&worker.name, AdminState::Drained)
            .is_err() =>
        {
            return not_found(url);
        }
        None => Ok(false),
        // A `preStop` hook must not shorten a drain that an operator has made to last.
        Some("restart") if fleet.shared_drain_of(worker) == Some(DrainEnd::Undrain) => Ok(false),
        Some("restart") => drain_everywhere(DrainEnd::Restart),
        Some("undrain") => drain_everywhere(DrainEnd::Undrain),
        Some(_) => Err("until must be restart or undrain"),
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
        "load": worker.requests(), "may_stop": fleet.may_stop(worker),
    });
    respond::json(StatusCode::OK, &body)
}

/// Ends both kinds of drain.
pub(super) fn undrain(server: &Server, url: &str) -> Response<Bytes> {
    let undrained = find(server, url).and_then(|member| {
        let worker = member.worker.name.clone();
        server
            .fleet
            .set_admin_state(&worker, AdminState::Active)
            .ok()?;
        server
            .fleet
            .change_setting(Setting::Drain {
                worker,
                until: None,
            })
            .ok()
    });
    match undrained {
        Some(_) => as_json(Ok(format!("Worker {url} undrained")), ""),
        None => not_found(url),
    }
}
