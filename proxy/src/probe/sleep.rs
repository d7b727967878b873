//! Finds out whether a worker's engine has been put to sleep, which its `/health` does not show.

use std::sync::Arc;

use super::{Prober, excerpt::Excerpt, worker_metrics};
use crate::fleet::Worker;

#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(super) enum SleepState {
    #[default]
    Awake,
    Asleep,
    /// The worker lacks `/is_sleeping`, and so `/sleep` too. It is not asked again.
    CannotSleep,
}

impl SleepState {
    /// Asks the worker. Without an answer, the state stays as it was.
    pub async fn update(&mut self, prober: &Prober, worker: &Arc<Worker>) {
        if *self == Self::CannotSleep {
            return;
        }
        let upstream = &prober.upstream;
        let Some(answer) = upstream
            .get_json(worker, "/is_sleeping", &prober.checks())
            .await
        else {
            return;
        };
        *self = match answer["is_sleeping"].as_bool() {
            None => Self::CannotSleep,
            Some(false) => Self::Awake,
            Some(true) if *self == Self::Awake && is_only_paused(prober, worker).await => {
                Self::Awake
            }
            Some(true) => Self::Asleep,
        };
    }
}

/// `/is_sleeping` is also true during a pause for new weights, when an engine may queue requests
/// on purpose. Only its metrics tell the two apart.
async fn is_only_paused(prober: &Prober, worker: &Arc<Worker>) -> bool {
    let excerpt = Excerpt::fetch(prober, worker).await;
    excerpt.is_some_and(|excerpt| worker_metrics::says_awake(&excerpt.text()))
}
