//! Keeps the state file and the tenants' totals current, from the start of the process to its exit.

use std::{sync::Arc, time::Duration};

use anyhow::Result;
use serde_json::Value;
use tokio::{task::spawn_blocking, time::sleep};
use tracing::{info, warn};

use crate::{cluster::state::State, observe::export::TenantTotals, server::Server};

const SAVE_EVERY: Duration = Duration::from_millis(250);
const SHARE_EVERY: Duration = Duration::from_secs(1);

pub(super) async fn keep_saved(server: Arc<Server>) {
    let mut has_failed = false;
    loop {
        sleep(SAVE_EVERY).await;
        let result = server.save_state().await;
        match (std::mem::replace(&mut has_failed, result.is_err()), result) {
            (false, Err(error)) => warn!("{error:#}"),
            (true, Ok(())) => info!("--state-file is written again"),
            _ => {}
        }
    }
}

/// The process that has the ports shares its counts at each scrape instead.
pub(super) async fn keep_shared(server: Arc<Server>, totals: Arc<TenantTotals>) {
    loop {
        sleep(SHARE_EVERY).await;
        if server.is_fleet_offered() {
            let _ = share(totals.clone()).await;
        }
    }
}

async fn share(totals: Arc<TenantTotals>) -> Result<Value> {
    Ok(spawn_blocking(move || totals.share()).await??)
}

pub(super) async fn save_at_exit(server: &Server, totals: Option<Arc<TenantTotals>>) -> Result<()> {
    let file = server
        .state_file
        .get()
        .filter(|_| !server.is_fleet_offered());
    // This stops `keep_saved`, which would write the file without the totals.
    server.set_fleet_offered(true);
    let mut state = State::of(&server.fleet);
    if let Some(totals) = totals {
        state.totals = Some(share(totals).await?);
    }
    match file {
        Some(file) => file.save(|| state).await,
        None => Ok(()),
    }
}
