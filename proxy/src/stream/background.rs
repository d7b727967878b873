//! Follows a `background` response to its end. Its engine goes on after the client's request has been
//! answered, so until then it counts as open, and its tokens are not known.

use std::{rc::Rc, sync::Arc, time::Duration};

use hyper::{HeaderMap, StatusCode, header::HeaderName, http::uri::PathAndQuery};
use serde::Deserialize;
use tokio::{
    task::spawn_local,
    time::{Instant, sleep, timeout},
};

use super::usage::Usage;
use crate::{
    fleet::Worker,
    request::{Bill, Input, ShardContext, fan_out::stored, headers},
    scheduler::{CountedBy, Tokens},
};

const ASK_EVERY: Duration = Duration::from_secs(1);

pub(super) struct Background {
    /// The worker checks the client's key.
    headers: HeaderMap,
    pub worker: Option<Arc<Worker>>,
    target: Option<PathAndQuery>,
}

#[derive(Deserialize)]
struct Stored {
    id: Option<String>,
    status: Option<String>,
    response: Option<Box<Stored>>,
}

impl Background {
    pub fn of(input: &Input) -> Option<Self> {
        let copy = |(name, value): (&HeaderName, _)| Some((name.clone(), headers::copy(value)?));
        input.runs_in_background().then(|| Self {
            headers: input.headers.iter().filter_map(copy).collect(),
            worker: None,
            target: None,
        })
    }

    /// `json` is the answer, or an event of it.
    pub fn find_id(&mut self, json: &[u8]) {
        if self.target.is_none()
            && let Ok(stored) = serde_json::from_slice::<Stored>(json)
        {
            let id = stored.response.map_or(stored.id, |response| response.id);
            self.target = id.and_then(|id| stored::target_of(&id).ok());
        }
    }

    pub fn has_begun(&self) -> bool {
        self.target.is_some()
    }

    /// Asks the worker until the response has ended, or for `--request-timeout-secs`.
    pub fn follow(
        self,
        context: &Rc<ShardContext>,
        bill: Rc<Bill>,
        estimate: Tokens,
        max_tokens: u64,
    ) {
        let (Some(worker), Some(target)) = (self.worker, self.target) else {
            return;
        };
        let (context, began) = (context.clone(), Instant::now());
        spawn_local(async move {
            let until_ended = async {
                loop {
                    sleep(ASK_EVERY).await;
                    match context
                        .upstream
                        .call(&worker, &target, None, &self.headers)
                        .await
                    {
                        Ok((StatusCode::OK, json)) if !is_running(&json) => {
                            return Usage::in_document(&json)?.tokens(None);
                        }
                        Ok((status, _)) if status.is_client_error() => return None,
                        _ => {}
                    }
                }
            };
            let counted = timeout(context.config.deadlines.request, until_ended);
            match worker.departed.run_until_cancelled(counted).await {
                Some(Ok(Some(tokens))) => bill.add(CountedBy::Worker, tokens),
                _ => {
                    let output = worker
                        .pace
                        .tokens_in(began.elapsed())
                        .min(max_tokens)
                        .max(estimate.output);
                    bill.add(CountedBy::Estimate, Tokens { output, ..estimate });
                }
            }
        });
    }
}

fn is_running(json: &[u8]) -> bool {
    let status = serde_json::from_slice(json)
        .ok()
        .and_then(|stored: Stored| stored.status);
    matches!(status.as_deref(), Some("queued" | "in_progress"))
}
