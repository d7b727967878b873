//! Serves the routes that drain and undrain a worker.

use bytes::Bytes;
use hyper::{Response, StatusCode};
use serde_json::json;
use tracing::info;

use super::worker_api::{failure, find, not_found, success};
use crate::{
    cluster::settings::{DrainEnd, Setting},
    fleet::{AdminState, Fleet, may_stop},
    respond,
    server::Server,
};

/// The end of a drain at every daemon, and whether it moves streams. `None` drains only at this one.
fn read_query(query: &str) -> Result<Option<(DrainEnd, bool)>, &'static str> {
    let option = |name: &str| {
        let mut options = form_urlencoded::parse(query.as_bytes());
        options.find_map(|(key, value)| (key == name).then_some(value))
    };
    let moves = option("move").map_or(Ok(false), |value| value.parse());
    let moves = moves.map_err(|_| "move must be true or false")?;
    match option("until").as_deref() {
        None if !moves => Ok(None),
        None | Some("restart") => Ok(Some((DrainEnd::Restart, moves))),
        Some("undrain") => Ok(Some((DrainEnd::Undrain, moves))),
        Some(_) => Err("until must be restart or undrain"),
    }
}

/// Asking again changes nothing, so a script can repeat the request until `may_stop` is true.
pub(super) fn drain(server: &Server, url: &str, query: &str) -> Response<Bytes> {
    let fleet = &server.fleet;
    let Some(view) = find(fleet, url) else {
        return not_found(url);
    };
    let (worker, name) = (&view.worker, &view.worker.name);
    let has_changed = match read_query(query) {
        Ok(Some((until, moves))) => fleet.settings.drain_everywhere(name, until, moves),
        Ok(None) => match fleet.registry.set_admin_state(name, AdminState::Drained) {
            Ok(()) => Ok(false),
            Err(_) => return not_found(url),
        },
        Err(problem) => Err(problem),
    };
    match has_changed {
        Ok(true) => info!("{} worker {name} was drained at every daemon", view.role()),
        Ok(false) => {}
        Err(problem) => {
            let error = format!("Worker {url} cannot be drained: {problem}");
            return failure(StatusCode::BAD_REQUEST, &error, "DRAIN_FAILED");
        }
    }
    let body = json!({
        "success": true, "message": format!("Worker {url} drained"),
        "load": worker.requests(), "may_stop": may_stop(fleet, worker),
        "resumes_streams": server.config().retries.resume_streams,
    });
    respond::json(StatusCode::OK, &body)
}

/// Ends both kinds of drain.
pub(super) fn undrain(fleet: &Fleet, url: &str) -> Response<Bytes> {
    let Some(view) = find(fleet, url) else {
        return not_found(url);
    };
    let name = &view.worker.name;
    if let Err(problem) = fleet.settings.check_is_not_stated(&Setting::undrain(name)) {
        let error = format!("Worker {url} cannot be undrained: {problem}");
        failure(StatusCode::BAD_REQUEST, &error, "UNDRAIN_FAILED")
    } else if let Ok(()) = fleet.registry.set_admin_state(name, AdminState::Active)
        && fleet.settings.undrain_everywhere(name).is_ok()
    {
        success(&format!("Worker {url} undrained"))
    } else {
        not_found(url)
    }
}
