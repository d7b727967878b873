//! Has a worker turn ids into text, since the proxy has no tokenizer.

use std::{rc::Rc, time::Duration};

use hyper::http::uri::PathAndQuery;
use serde::Deserialize;
use serde_json::json;
use tokio::time::timeout;

use crate::{
    body::{JsonBody, Unresumable},
    generation::Exchange,
    request::Input,
};

const ANSWER_WITHIN: Duration = Duration::from_secs(5);

#[derive(Deserialize)]
struct Detokenized {
    prompt: String,
}

pub(super) async fn ask_worker(
    exchange: &Exchange,
    request: &Input,
    ids: &[u32],
) -> Result<String, Unresumable> {
    let body = json!({"model": request.model(), "tokens": ids}).to_string();
    let body = JsonBody::scan(body.into()).map_err(|_| Unresumable::NoTokenizer)?;
    let target = PathAndQuery::from_static("/detokenize");
    let call = Rc::new(request.post_instead(target, body));
    let mut part = exchange.part("detokenize");
    let ask = async {
        let mut answer = part.answer(&call).await.ok()?;
        let json = answer.body_mut().read_whole().await?;
        let found = serde_json::from_slice::<Detokenized>(&json).ok();
        found.filter(|_| answer.status().is_success())
    };
    let found = timeout(ANSWER_WITHIN, ask).await.ok().flatten();
    found
        .map(|found| found.prompt)
        .ok_or(Unresumable::NoTokenizer)
}
