//! Has a worker turn ids into text, since the proxy has no tokenizer.

use std::time::Duration;

use hyper::StatusCode;
use serde::Deserialize;
use serde_json::json;
use tokio::time::timeout;

use crate::{
    body::Unresumable,
    fleet::{EligibleSlots, WorkerId},
    request::{Input, ShardContext},
    routing::in_turn,
};

const ANSWER_WITHIN: Duration = Duration::from_secs(5);
const MAX_WORKERS: usize = 4;

#[derive(Deserialize)]
struct Detokenized {
    prompt: String,
}

/// The `avoided` workers are asked last.
pub(super) async fn ask_worker(
    context: &ShardContext,
    input: &Input,
    eligible: &EligibleSlots,
    avoided: &[WorkerId],
    ids: &[u32],
) -> Result<String, Unresumable> {
    let (body, mut avoided) = (
        json!({"model": input.model(), "tokens": ids}),
        avoided.to_vec(),
    );
    let ask = async {
        for _ in 0..MAX_WORKERS {
            let slot = in_turn(&eligible.serving, &avoided)?.slot;
            match context
                .upstream
                .post(slot.worker(), "/detokenize", body.clone(), &input.headers)
                .await
            {
                Ok((StatusCode::OK, json)) => {
                    return serde_json::from_slice::<Detokenized>(&json).ok();
                }
                Ok((status, _)) if status.is_client_error() => break,
                _ => avoided.push(slot.worker().id),
            }
        }
        None
    };
    let found = timeout(ANSWER_WITHIN, ask).await.ok().flatten();
    found
        .map(|found| found.prompt)
        .ok_or(Unresumable::NoTokenizer)
}
