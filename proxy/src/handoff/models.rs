//! Asks workers for their models: for the fleet's own use, and for a client's `/v1/models`.

use std::{
    collections::{HashMap, HashSet},
    rc::Rc,
    sync::Arc,
};

use bytes::Bytes;
use futures_util::{StreamExt, stream};
use hyper::header::CONTENT_LENGTH;
use serde_json::{Value, json};

use super::{
    Answer, Audience, Handoff, Head,
    single::{MAX_FAN_OUT, no_workers},
};
use crate::{
    body::Chunks,
    config::HealthChecks,
    error::Error,
    fleet::{Fleet, Member, Models, Worker},
    upstream::Upstream,
};

/// Workers that are asked for each distinct list, so that one that is dying hides no model.
const SPOKESMEN: usize = 2;

/// False if asking again might get an answer.
pub(crate) async fn learn_models(
    fleet: &Fleet,
    upstream: &Upstream,
    worker: &Arc<Worker>,
    checks: &HealthChecks,
) -> bool {
    let answer = upstream.ask(worker, "/v1/models", checks).await;
    if let Some(models) = answer.as_ref().map(Models::read) {
        fleet.learn(worker, |info| {
            (info.model, info.models) = (models.names.first().cloned(), models)
        });
    }
    answer.is_some()
}

impl Handoff {
    /// The next request may name an adapter that was just loaded, and cannot wait for a probe.
    pub async fn relearn_models(&self) {
        let members = self.answering_members();
        let learn = async |member: &Arc<Member>| {
            learn_models(
                &self.fleet,
                &self.upstream,
                &member.worker,
                &self.config.health,
            )
            .await;
        };
        stream::iter(&members)
            .for_each_concurrent(MAX_FAN_OUT, learn)
            .await;
        self.fleet.until_published().await;
    }

    /// Workers are asked rather than remembered, so that they judge the client's key.
    pub async fn list_models(self: &Rc<Self>, head: Head) -> Result<Answer, Error> {
        let (snapshot, mut lists) = (
            Arc::clone(&self.fleet.snapshot()),
            HashMap::<_, usize>::new(),
        );
        let serving = snapshot.members().iter().filter(|member| member.serving);
        let spokesmen: Vec<_> = serving
            .filter(|member| {
                let asked = lists.entry(&member.info.models.names).or_default();
                *asked += 1;
                *asked <= SPOKESMEN
            })
            .cloned()
            .collect();
        if lists.len() < 2 {
            return self
                .forward(Audience::AnyWorker, None, head, Chunks::default())
                .await;
        }

        let answers = self
            .ask_each(&spokesmen, self.plain(&head, &|_, _| Chunks::default()))
            .await;
        let is_listing = |answer: &&Answer| answer.status().is_success();
        let listings = answers.iter().flatten().filter(is_listing);
        let listings: Vec<Value> = listings
            .filter_map(|answer| serde_json::from_slice(answer.body().whole()?).ok())
            .collect();
        let mut named = HashSet::new();
        let cards = listings
            .iter()
            .filter_map(|listing| listing["data"].as_array())
            .flatten();
        let usable: Vec<_> = cards
            .filter(|card| {
                let name = card["id"].as_str();
                named.insert(name) && snapshot.why_unready(snapshot.eligible_for(name)).is_none()
            })
            .collect();

        let best = answers
            .into_iter()
            .min_by_key(|answer| !answer.as_ref().is_ok_and(|answer| is_listing(&answer)));
        let mut answer = best.unwrap_or_else(|| Err(no_workers()))?;
        if !listings.is_empty() {
            answer.headers_mut().remove(CONTENT_LENGTH);
            *answer.body_mut() =
                Bytes::from(json!({"object": "list", "data": usable}).to_string()).into();
        }
        Ok(answer)
    }
}
