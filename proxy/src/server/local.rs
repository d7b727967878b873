//! Answers the routes that go to no worker. They take no permit, so a proxy that is full can still
//! be probed and be given workers.

use std::net::IpAddr;

use bytes::Bytes;
use hyper::{Response, StatusCode, http::request::Parts};
use serde_json::json;
use tokio::task::spawn_blocking;

use super::{
    Server, Shard,
    admin::{worker_edits, worker_lists},
    auth::AccessLevel,
    probes,
    routes::Local,
};
use crate::{
    error::Error,
    request::{Upload, check_is_uncompressed},
    respond,
    scheduler::Charge,
};

/// `variable` is the part of the path that the client chose, such as a worker's URL.
pub(super) async fn answer(
    shard: &Shard,
    route: Local,
    variable: &str,
    peer: IpAddr,
    head: &mut Parts,
    upload: &mut Upload,
) -> Result<Response<Bytes>, Error> {
    let (server, query) = (&shard.server, head.uri.query().unwrap_or_default());
    match route {
        // Probes need no key, so they name workers only to a caller who may list them.
        Local::Probe(probe) => {
            let trusted = server.authorize(
                &server.config(),
                AccessLevel::Fleet,
                peer,
                &mut head.headers,
            );
            Ok(probes::answer(shard, probe, trusted.is_ok()).await)
        }
        // A large fleet's list takes long enough to hold up the shard's streams.
        Local::View(listing) => {
            let (server, url) = (server.clone(), variable.to_owned());
            let shown = spawn_blocking(move || worker_lists::show(&server, listing, &url)).await;
            shown.map_err(|_| Error::Unavailable("the list could not be made".into()))
        }
        Local::Edit(edit) => {
            check_is_uncompressed(&head.headers)?;
            let charge = Charge::new(&server.shared.scheduler.memory, None);
            let body = upload.read(&shard.context().uploads, charge).await?;
            if server.is_fleet_offered() {
                return Err(Error::Unavailable(
                    "another process is taking over: ask again".into(),
                ));
            }
            Ok(worker_edits::apply(server, edit, variable, query, &body).await)
        }
        Local::FinishSession => finish_session(server, query),
        Local::Unsupported(reason) => Err(Error::NotImplemented(reason)),
    }
}

fn finish_session(server: &Server, query: &str) -> Result<Response<Bytes>, Error> {
    let name = form_urlencoded::parse(query.as_bytes()).find(|(key, _)| key == "session_id");
    let (_, name) = name.ok_or_else(|| Error::BadRequest("the query has no session_id".into()))?;
    server.shared.planner.router.finish_session(&name);
    let body = json!({"status": "ok", "session_id": name});
    Ok(respond::json(StatusCode::OK, &body))
}
