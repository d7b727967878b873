//! Finds out whether a worker's engine has been put to sleep, which its `/health` does not show.

use std::sync::Arc;

use super::{excerpt::Excerpt, metrics};
use crate::{
    engine::{Prober, SleepState},
    fleet::Worker,
};

pub(super) async fn ask(prober: &Prober, worker: &Arc<Worker>, before: SleepState) -> SleepState {
    let Some(answer) = prober
        .upstream
        .get_json(worker, "/is_sleeping", &prober.checks())
        .await
    else {
        return before;
    };
    match answer["is_sleeping"].as_bool() {
        // The worker lacks this route, and so `/sleep` too.
        None => SleepState::CannotSleep,
        Some(false) => SleepState::Awake,
        Some(true) if before == SleepState::Awake && is_only_paused(prober, worker).await => {
            SleepState::Awake
        }
        Some(true) => SleepState::Asleep,
    }
}

/// `/is_sleeping` is also true during a pause for new weights, when an engine may queue requests
/// on purpose. Only its metrics tell the two apart.
async fn is_only_paused(prober: &Prober, worker: &Arc<Worker>) -> bool {
    let excerpt = Excerpt::fetch(prober, worker).await;
    excerpt.is_some_and(|excerpt| metrics::says_awake(&excerpt.text()))
}
