//! Says which workers could not go on with a stream, although they serve its model.

use std::sync::atomic::Ordering::Relaxed;

use tracing::warn;

use crate::{
    body::Unresumable,
    engine,
    fleet::{EligibleSlots, Worker, WorkerId, WorkerView},
    generation::Generation,
    request::Input,
    role::Role,
};

fn obstacle(current: &WorkerView, other: &WorkerView, is_chat: bool) -> Option<Unresumable> {
    if current.worker.spec.engine != other.worker.spec.engine
        || current.format.has_weights_of(&other.format) == Some(false)
    {
        return Some(Unresumable::NoAnswer);
    }
    let ignores_ids =
        other.worker.ignores_prompt_ids.load(Relaxed) && other.worker.spec.role != Role::Prefill;
    (is_chat && ignores_ids).then_some(Unresumable::IdsIgnored)
}

/// Why the engine that has begun a stream could not go on with it.
pub(super) fn engines_obstacle(generation: &Generation, input: &Input) -> Option<Unresumable> {
    let (decode, (api, body)) = generation.record.decode.as_ref().zip(input.generation())?;
    engine::of(decode.slot.worker()).obstacle_to_resuming(api, body)
}

/// Fails if all workers but the current one are unfit.
pub(super) fn unfit_workers(
    eligible: &EligibleSlots,
    current: &WorkerView,
    is_chat: bool,
) -> Result<Vec<WorkerId>, Unresumable> {
    let (mut unfit, mut why, mut has_fit) = (Vec::new(), None, false);
    for other in eligible.views.iter().filter(|other| other.serving) {
        let could_answer =
            other.worker.spec.role != Role::Prefill && other.worker.id != current.worker.id;
        let obstacle = obstacle(current, other, is_chat);
        unfit.extend(obstacle.map(|_| other.worker.id));
        if could_answer {
            (why, has_fit) = (why.or(obstacle), has_fit || obstacle.is_none());
        }
    }
    why.filter(|_| !has_fit).map_or(Ok(unfit), Err)
}

/// The planner turns to an unfit worker if every other has failed.
pub(super) fn check(current: &WorkerView, chosen: &WorkerView) -> Result<(), Unresumable> {
    obstacle(current, chosen, false).map_or(Ok(()), Err)
}

pub(in crate::stream) fn note_ignored_ids(worker: &Worker) {
    if !worker.ignores_prompt_ids.swap(true, Relaxed) {
        warn!(
            "worker {} ignores a chat's prompt ids, so no chat is resumed there or moved to it: without a KV connector, vLLM 0.36 needs --enable-prompt-token-ids",
            worker.name
        );
    }
}
