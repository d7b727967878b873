//! Asks a worker for its fingerprint: before it is admitted, and again while some other worker's
//! differs. `fleet/pairing/fingerprint.rs` reads the answers.

use std::{
    rc::Rc,
    sync::{Arc, atomic::Ordering::Relaxed},
    time::Duration,
};

use serde_json::json;
use tokio::{
    task::spawn_local,
    time::{Instant, timeout},
};
use tokio_util::task::AbortOnDropHandle;

use crate::{
    fleet::{Fleet, Rendering, Weights, Worker, tp_size_in},
    upstream::Upstream,
};

/// Daemons compare their workers' fingerprints, so neither this nor the chat below may change.
const PROMPT: &str = "The lighthouse keeper counted 47 ships that winter, wrote each name in a blue \
    notebook, and then asked: fn main() { println!(\"why?\"); }";
/// The request may have to wait in the engine's queue.
const ANSWER_WITHIN: Duration = Duration::from_secs(120);
/// How long a health probe waits for the answers. After that it looks again in its next round.
const WAIT_IN_ROUND: Duration = Duration::from_secs(1);
const RETRY_AFTER: Duration = Duration::from_secs(1);
const LONGEST_PAUSE: Duration = Duration::from_secs(30);

/// Belongs to one process of the worker, so that no late answer is taken for the next one's.
#[derive(Default)]
pub(super) struct FingerprintCheck {
    running: Option<AbortOnDropHandle<Answered>>,
    last: Option<Asked>,
    /// Whether the worker has answered, or has refused in a way that asking again would not change.
    pub is_known: bool,
}

/// Which of the two requests got an answer, or a refusal that asking again would not change.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum Answered {
    #[default]
    Neither,
    OnlyWeights,
    Both,
}

struct Asked {
    at: Instant,
    rivals: Option<u64>,
    /// How many times in a row it has not answered.
    misses: u32,
}

impl FingerprintCheck {
    /// Call this after each health probe that passes.
    pub async fn advance(
        &mut self,
        fleet: &Arc<Fleet>,
        upstream: &Rc<Upstream>,
        worker: &Arc<Worker>,
    ) {
        if self.running.is_none() && self.take_turn(fleet, worker) {
            let (fleet, upstream, worker) = (fleet.clone(), upstream.clone(), worker.clone());
            let is_first = !self.is_known;
            let ask = async move {
                timeout(ANSWER_WITHIN, ask(&fleet, &upstream, &worker, is_first)).await
            };
            let task = spawn_local(async { ask.await.unwrap_or_default() });
            self.running = Some(AbortOnDropHandle::new(task));
        }
        // Only a worker that waits to be admitted is worth holding up its health probes.
        let is_waiting = !worker.health().passes_probes();
        if let Some(task) = self
            .running
            .as_mut()
            .filter(|task| is_waiting || task.is_finished())
            && let Ok(answered) = timeout(WAIT_IN_ROUND, task).await
            && let Some(last) = &mut self.last
        {
            let answered = answered.unwrap_or_default();
            last.misses = if answered == Answered::Both {
                0
            } else {
                last.misses + 1
            };
            self.is_known |= answered != Answered::Neither;
            self.running = None;
        }
    }

    fn take_turn(&mut self, fleet: &Fleet, worker: &Worker) -> bool {
        let snapshot = fleet.snapshot();
        let view = snapshot.view(worker.id);
        let rivals = view.and_then(|view| view.rivals);
        let has_changed = view.is_some_and(|view| view.info.earlier_weights.is_some());
        let is_due = self.last.as_ref().is_none_or(|last| {
            let pause = match (last.misses, rivals) {
                (1.., _) => LONGEST_PAUSE.min(RETRY_AFTER * last.misses),
                // Its earlier weights stay valid until every peer has had time to be asked too.
                _ if has_changed => LONGEST_PAUSE,
                (_, Some(_)) if rivals != last.rivals => RETRY_AFTER,
                (_, Some(_)) => LONGEST_PAUSE,
                (_, None) => Duration::MAX,
            };
            last.at.elapsed() >= pause
        });
        if is_due {
            let misses = self.last.as_ref().map_or(0, |last| last.misses);
            self.last = Some(Asked {
                at: Instant::now(),
                rivals,
                misses,
            });
        }
        is_due
    }
}

/// A refusal is no evidence.
async fn ask(fleet: &Fleet, upstream: &Upstream, worker: &Arc<Worker>, is_first: bool) -> Answered {
    // No tokenizer makes more tokens than bytes, apart from one at each end.
    worker
        .probe_tokens
        .fetch_add(PROMPT.len() as u64 + 2, Relaxed);
    let completion =
        json!({"prompt": PROMPT, "max_tokens": 1, "temperature": 0, "echo": true, "logprobs": 4});
    let Some(completion) = upstream.probe(worker, "/v1/completions", completion).await else {
        return Answered::Neither;
    };
    let turns = [
        ("system", "Be brief."),
        ("user", "Hello"),
        ("assistant", "Hi"),
        ("user", "Why?"),
    ];
    let messages = turns.map(|(role, content)| json!({"role": role, "content": content}));
    let chat = json!({"messages": messages, "return_token_strs": true});
    let chat = upstream.probe(worker, "/tokenize", chat).await;

    let choice = &completion["choices"][0];
    fleet.learn(worker, |info| {
        // Whatever we have is of an earlier process, or from a predecessor of ours.
        if is_first {
            (info.weights, info.rendering) = (None, None);
        }
        info.rendering = chat.as_ref().and_then(Rendering::read).or(info.rendering);
        info.returns_routed_experts = choice["routed_experts"].is_string();
        info.tp_size = completion["system_fingerprint"]
            .as_str()
            .and_then(tp_size_in);
        info.earlier_weights = None;
        // Keeping a fingerprint that agrees spares the other daemons a new report.
        if let Some(weights) = Weights::read(&choice["logprobs"])
            && !info
                .weights
                .as_ref()
                .is_some_and(|known| known.agrees_with(&weights))
        {
            info.earlier_weights = info.weights.replace(weights);
        }
    });
    chat.map_or(Answered::OnlyWeights, |_| Answered::Both)
}
