//! Judges one worker. Its probes may pass although it stalls, fails its legs or can get none.

use std::time::Duration;

use tokio::time::Instant;

use super::{
    WorkerStatus,
    document::{Condition, Level},
    worker_history::WorkerHistory,
};
use crate::{
    fleet::{AdminState, HealthStatus, Origin, WorkerView},
    observe::LONG_SILENCE,
};

/// Without an engine's count of tokens, a long answer cannot be told from one that will never come.
const LONG_ANSWER: Duration = Duration::from_secs(30);
/// A worker that has gone on serving for this long after a failed leg has recovered.
const CLEAN_RUN: Duration = Duration::from_secs(10);
const RECOVERY_SHOWN_FOR: Duration = Duration::from_secs(60);

fn in_words(time: Duration) -> String {
    match time.as_secs() {
        seconds @ ..120 => format!("{seconds} s"),
        seconds @ ..7200 => format!("{} min", seconds / 60),
        seconds => format!("{} h", seconds / 3600),
    }
}

/// Whether the operator has taken the worker out of use. A pod leaves whether it was deleted or has died.
pub(super) fn is_set_aside(view: &WorkerView) -> bool {
    match view.admin_state {
        AdminState::Active => view.weight == 0.0,
        AdminState::Drained => true,
        AdminState::Leaving => view.worker.origin != Origin::Pod || view.health.passes_probes(),
    }
}

pub(super) fn of(
    view: &WorkerView,
    status: &WorkerStatus,
    history: &WorkerHistory,
    lacks_partner: bool,
) -> Condition {
    if is_set_aside(view) {
        // A stalled leg is why a drain does not end.
        return by_waits(view, status).unwrap_or_else(|| set_aside(view));
    }
    if let Some(condition) = by_health(view, history).or_else(|| by_waits(view, status)) {
        return condition;
    }
    if lacks_partner {
        Condition::new(Level::Warn, "unpaired", ": it lacks a partner")
    } else if !view.serving {
        Condition::new(Level::Warn, "unused", ": see its warning")
    } else {
        by_failures(view, history)
    }
}

fn set_aside(view: &WorkerView) -> Condition {
    if !view.is_draining() {
        return Condition::new(Level::Expected, "drained", ": its weight is 0");
    }
    let rest = if view.health == HealthStatus::Down {
        ", and down"
    } else {
        ""
    };
    Condition::new(Level::Expected, view.state(), rest)
}

fn by_health(view: &WorkerView, history: &WorkerHistory) -> Option<Condition> {
    let state = view.worker.state();
    let label = state.cause.map(|cause| cause.replace('_', " "));
    let probe = state.probe_fault.map(|fault| format!("it {fault}"));
    let (level, cause) = match view.health {
        HealthStatus::Healthy => return None,
        HealthStatus::Starting => {
            let pending = || "it has yet to pass its first checks".to_owned();
            (Level::Warn, Some(probe.unwrap_or_else(pending)))
        }
        HealthStatus::Down => (Level::Bad, probe.or(label)),
        HealthStatus::Ejected => (Level::Bad, label),
    };
    let age = in_words(history.health_since.elapsed());
    let cause = cause.map_or(String::new(), |cause| format!(": {cause}"));
    let rest = format!(" for {age}{cause}");
    Some(Condition::new(level, view.health.name(), &rest))
}

fn by_waits(view: &WorkerView, status: &WorkerStatus) -> Option<Condition> {
    let [next_token, first_token, answer] = [
        status.next_token_wait_ms,
        status.first_token_wait_ms,
        status.answer_wait_ms,
    ]
    .map(Duration::from_millis);
    let state = view.worker.state();
    let is_recent = |time: Instant| time.elapsed() < LONG_ANSWER;
    let count = state.generated.filter(|count| is_recent(count.last_read));
    // Only the part of the wait that lies between two equal readings is known to have had no token.
    let without_tokens = count.map(|count| {
        let waited_by_then = answer.saturating_sub(count.last_read.elapsed());
        waited_by_then.min(count.last_read - count.first_read)
    });
    let may_be_stalled = count.is_none() && !state.silence.last_output.is_some_and(is_recent);
    let (level, word, what, wait) = if next_token >= LONG_SILENCE {
        (
            Level::Bad,
            "stalled",
            "an answer has had no more output",
            next_token,
        )
    } else if without_tokens >= Some(LONG_SILENCE) {
        (
            Level::Bad,
            "stalled",
            "it generates nothing, and has owed an answer",
            answer,
        )
    } else if first_token >= LONG_SILENCE {
        (
            Level::Warn,
            "slow",
            "it has owed a first token",
            first_token,
        )
    } else if may_be_stalled && answer >= LONG_ANSWER {
        (Level::Warn, "slow", "it has owed an answer", answer)
    } else {
        return None;
    };
    let rest = format!(": {what} for {}", in_words(wait));
    Some(Condition::new(level, word, &rest))
}

fn by_failures(view: &WorkerView, history: &WorkerHistory) -> Condition {
    let failed = history
        .last_failure
        .filter(|_| history.recent_failures() > 0);
    let came_back = history
        .came_back
        .filter(|at| at.elapsed() < RECOVERY_SHOWN_FOR);
    if let Some(at) = came_back.filter(|_| came_back >= failed) {
        let rest = format!(" {} ago", in_words(at.elapsed()));
        return Condition::new(Level::Good, "recovered", &rest);
    }
    let Some(failed) = failed else {
        return Condition::new(Level::Good, "healthy", "");
    };
    let rest = format!(": a leg last failed {} ago", in_words(failed.elapsed()));
    if view.worker.state().silence.last_output >= Some(failed + CLEAN_RUN) {
        Condition::new(Level::Good, "recovered", &rest)
    } else {
        Condition::new(Level::Warn, "failing", &rest)
    }
}
