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
    #[serde(alias = "text")]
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
    let mut body = json!({"tokens": ids});
    if let Some(model) = input.model() {
        body["model"] = model.into();
    }
    let (upstream, mut avoided) = (&context.upstream, avoided.to_vec());
    let ask = async {
        for _ in 0..MAX_WORKERS {
            let slot = in_turn(&eligible.serving, &avoided)?.slot;
            let answer = upstream.post(slot.worker(), "/detokenize", body.clone(), &input.headers);
            match answer.await {
                Ok((StatusCode::OK, json)) => return serde_json::from_slice(&json).ok(),
                Ok((status, _)) if status.is_client_error() => break,
                _ => avoided.push(slot.worker().id),
            }
        }
        None
    };
    match timeout(ANSWER_WITHIN, ask).await {
        Ok(Some(Detokenized { prompt })) => Ok(prompt),
        _ => Err(Unresumable::NoTokenizer),
    }
}
