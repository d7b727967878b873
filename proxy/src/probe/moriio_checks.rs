//! Asks a MoRI-IO worker for two things that its registration leaves out.

use std::{sync::Arc, time::Duration};

use super::Prober;
use crate::{
    fleet::{Fleet, USUAL_HOLD, Worker},
    upstream,
};

/// Only a worker in vLLM's development mode says. Returns false if asking again might get an answer.
pub(super) async fn learn_hold(prober: &Prober, worker: &Arc<Worker>) -> bool {
    let Prober { fleet, upstream } = prober;
    let Some(answer) = upstream
        .get_json(worker, "/server_info?config_format=json", &prober.checks())
        .await
    else {
        return false;
    };
    let transfer = &answer["vllm_config"]["kv_transfer_config"];
    let stated = &transfer["kv_connector_extra_config"]["defer_timeout"];
    let stated = stated.as_f64().or_else(|| stated.as_str()?.parse().ok());
    let hold = stated.and_then(|seconds| Duration::try_from_secs_f64(seconds).ok());
    let hold = hold.or((transfer["kv_connector"] == "MoRIIOConnector").then_some(USUAL_HOLD));
    fleet.learn(worker, |info| {
        info.hold_ms = hold.map(|hold| hold.as_millis() as u64)
    });
    true
}

/// An instance with a headless node registers as one on a single node does, and its peers would wait
/// for good for the ranks on that node. Only their ports show it. Returns whether that is so.
pub(super) async fn learn_ranks_elsewhere(fleet: &Fleet, worker: &Worker) -> bool {
    let moriio = worker.spec.moriio.as_ref();
    let Some(moriio) = moriio.filter(|moriio| moriio.dp_size > 1 && moriio.span.is_none()) else {
        return false;
    };
    let listens = async |rank: u16| {
        let port = moriio.notify_ports(rank).start;
        upstream::listens(&moriio.host, port.try_into().ok()?).await
    };
    let are_elsewhere =
        listens(moriio.dp_size - 1).await == Some(false) && listens(0).await == Some(true);
    fleet.learn(worker, |info| info.has_ranks_elsewhere = are_elsewhere);
    are_elsewhere
}
