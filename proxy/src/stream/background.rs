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
    connector::{AttemptId, TenantMark, WorkerMark},
    fleet::Worker,
    request::{Bill, Input, ShardContext, fan_out::stored, headers},
    scheduler::{CountedBy, Tokens},
};

const ASK_EVERY: Duration = Duration::from_secs(1);

pub(super) struct Background {
    /// The worker checks the client's key.
    headers: HeaderMap,
    owner: Option<TenantMark>,
    /// The worker that was sent the request, and the response's path there.
    stored: Option<(Arc<Worker>, PathAndQuery)>,
}

#[derive(Deserialize)]
struct Stored {
    status: String,
}

impl Background {
    pub fn of(input: &Input) -> Option<Self> {
        let copy = |(name, value): (&HeaderName, _)| Some((name.clone(), headers::copy(value)?));
        let (api, body) = input.generation()?;
        body.runs_in_background(api).then(|| Self {
            headers: input.headers.iter().filter_map(copy).collect(),
            owner: input.owner,
            stored: None,
        })
    }

    /// The proxy makes the response's id, so it knows that even if no answer has come.
    pub fn note_attempt(&mut self, worker: &Arc<Worker>, attempt: AttemptId) {
        let id = WorkerMark::of(worker).response_id(&attempt.to_string(), self.owner);
        self.stored = stored::target_of(&id)
            .ok()
            .map(|target| (worker.clone(), target));
    }

    /// Asks the worker until the response has ended, or for `--request-timeout-secs`.
    pub fn follow(
        self,
        context: &Rc<ShardContext>,
        bill: Rc<Bill>,
        estimate: Tokens,
        max_tokens: u64,
    ) {
        let Some((worker, target)) = self.stored else {
            return;
        };
        let (context, began) = (context.clone(), Instant::now());
        spawn_local(async move {
            let until_ended = async {
                loop {
                    sleep(ASK_EVERY).await;
                    let ask = context.upstream.call(&worker, &target, None, &self.headers);
                    match ask.await {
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
                    let by_time = worker.pace.tokens_in(began.elapsed());
                    let output = by_time.min(max_tokens).max(estimate.output);
                    bill.add(CountedBy::Estimate, Tokens { output, ..estimate });
                }
            }
        });
    }
}

fn is_running(json: &[u8]) -> bool {
    serde_json::from_slice(json)
        .is_ok_and(|stored: Stored| matches!(&*stored.status, "queued" | "in_progress"))
}
