//! Applies a new version of `--config` to the running process.

use std::sync::Arc;

use anyhow::{Result, bail};
use metrics::gauge;
use tracing::{info, warn};

use crate::{
    cluster::settings::GroupWeights,
    config::{Config, Reloaded},
    fleet::{Fleet, WorkerSpec, pairing::groups, registry::membership},
    observe::{log, series},
    server::Server,
};

/// Changes nothing unless all of the file, and every file that it names, can be used.
pub(super) fn reload(server: &Server) -> Result<()> {
    let old = server.config();
    let Some(Reloaded {
        config,
        applied,
        need_takeover,
        warnings,
    }) = old.reload()?
    else {
        return Ok(());
    };
    check_groups(
        &config,
        &server.fleet.settings.group_weights(),
        &server.fleet,
    )?;
    let (before, after) = (
        WorkerSpec::all_named(&old)?,
        WorkerSpec::all_named(&config)?,
    );
    server.credentials.reload(&config)?;

    log::set_level(config.telemetry.log_level);
    let config = Arc::new(config);
    server.reconfigure(&config);
    membership::follow_flags(&server.fleet, &before, after);

    gauge!(series::TAKEOVER_NEEDED).set(u8::from(!need_takeover.is_empty()));
    if !applied.is_empty() {
        info!("these keys have changed: {}", applied.join(", "));
    }
    if !need_takeover.is_empty() {
        warn!(target: log::FLAGS, "these keys keep their old values until a takeover: {}", need_takeover.join(", "));
    }
    let absent = config
        .stated()
        .workers
        .keys()
        .filter(|name| !server.fleet.registry.has(name));
    let absent =
        absent.map(|name| format!("--config has a table for {name}, which is not in the fleet"));
    for warning in warnings.into_iter().chain(absent) {
        warn!(target: log::FLAGS, "{warning}");
    }
    Ok(())
}

/// A weight for a misspelt group would leave its share to the others.
pub(super) fn check_groups(config: &Config, old: &GroupWeights, fleet: &Fleet) -> Result<()> {
    let stated = config.stated();
    let is_stated = |name: &str| {
        stated
            .workers
            .values()
            .any(|worker| worker.group.as_deref() == Some(name))
    };
    let weights = stated
        .groups
        .iter()
        .map(|(name, group)| (name.clone(), group.weight))
        .collect();
    for name in groups::unknown_in(&weights, old, &fleet.snapshot()) {
        let group = &stated.groups[name];
        if !group.is_forced && !is_stated(name) {
            bail!(
                "--config, line {}: no worker is in the group {name}: if one will be, add `force = true`",
                group.line
            );
        }
    }
    Ok(())
}
