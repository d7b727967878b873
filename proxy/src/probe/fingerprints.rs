//! Asks a worker for its fingerprint: before it is admitted, and again while some other worker's
//! differs. `fleet/pairing/fingerprint.rs` reads the answers.

use std::{
    sync::{Arc, atomic::Ordering::Relaxed},
    time::Duration,
};

use serde_json::json;
use tokio::{
    task::spawn_local,
    time::{Instant, timeout},
};
use tokio_util::task::AbortOnDropHandle;

use super::Prober;
use crate::fleet::{Fleet, Rendering, Weights, Worker, tp_size_in};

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
    last_asked: Option<Instant>,
    /// The worker's rivals at that time.
    last_rivals: Option<u64>,
    /// How many times in a row it has not answered.
    misses: u32,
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

impl FingerprintCheck {
    /// Call this after each health probe that passes.
    pub async fn advance(&mut self, prober: &Prober, worker: &Arc<Worker>) {
        if self.running.is_none() && self.take_turn(&prober.fleet, worker) {
            let (prober, worker) = (prober.clone(), worker.clone());
            let is_first = !self.is_known;
            let task = spawn_local(async move {
                let answered = timeout(ANSWER_WITHIN, ask(&prober, &worker, is_first)).await;
                answered.unwrap_or_default()
            });
            self.running = Some(AbortOnDropHandle::new(task));
        }
        // Only a worker that waits to be admitted is worth holding up its health probes.
        let is_waiting = !worker.health().passes_probes();
        if let Some(task) = &mut self.running
            && (is_waiting || task.is_finished())
            && let Ok(answered) = timeout(WAIT_IN_ROUND, task).await
        {
            let answered = answered.unwrap_or_default();
            self.misses = match answered {
                Answered::Both => 0,
                _ => self.misses + 1,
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
        let pause = match (self.misses, rivals) {
            (1.., _) => LONGEST_PAUSE.min(RETRY_AFTER * self.misses),
            // Its earlier weights stay valid until every peer has had time to be asked too.
            _ if has_changed => LONGEST_PAUSE,
            (_, Some(_)) if rivals != self.last_rivals => RETRY_AFTER,
            (_, Some(_)) => LONGEST_PAUSE,
            (_, None) => Duration::MAX,
        };
        let is_due = self.last_asked.is_none_or(|at| at.elapsed() >= pause);
        if is_due {
            self.last_asked = Some(Instant::now());
            self.last_rivals = rivals;
        }
        is_due
    }
}

/// A refusal is no evidence.
async fn ask(prober: &Prober, worker: &Arc<Worker>, is_first: bool) -> Answered {
    let Prober { fleet, upstream } = prober;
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
            && !matches!(&info.weights, Some(known) if known.agrees_with(&weights))
        {
            info.earlier_weights = info.weights.replace(weights);
        }
    });
    chat.map_or(Answered::OnlyWeights, |_| Answered::Both)
}
