//! Brings a prefix into prefill's cache, before prefill is sent its leg.
//!
//! That is an ordinary transfer of the prompt's start, for one token. Prefill's own leg stays as it is, and finds the
//! blocks by their hashes. So whatever becomes of a fetch, it can cost time but cannot change the answer.

use std::rc::Rc;

use tokio::time::Instant;

use super::{Generation, TimeLimit};
use crate::{
    error::Fault,
    fleet::Reservation,
    observe::series::{self, FetchResult},
    request::Input,
    role::Role,
    routing::{
        Reason,
        estimates::FetchSample,
        planner::{Plan, PlanRequest, PlannedLeg, PrefixFetch},
    },
};

impl Generation {
    /// If prefill then has the prefix, `prefill` and its `load` are lowered to what is left.
    pub(super) async fn fetch_prefix(
        &mut self,
        fetch: PrefixFetch,
        (prefill, load): (&mut PlannedLeg, &mut Reservation),
        input: &Input,
        wanted: &PlanRequest<'_>,
        limit: TimeLimit,
    ) {
        let PrefixFetch {
            legs,
            advice,
            rest,
            sample,
        } = fetch;
        let (request, began) = (&self.request, Instant::now());
        let limit = TimeLimit {
            at: began + advice.limit.min((limit.at - began) / 2),
            ..limit
        };
        // As a generation of its own, it frees its blocks however it ends.
        let mut fetching = Self::another(
            request,
            request.span.as_ref().map(|span| span.part("fetch")),
        );
        let start = Rc::new(input.cut_to(advice.tokens));
        fetching.input = Some(start.clone());
        let attempt = fetching
            .attempt(Plan::Transfer(legs), &start, wanted, limit)
            .await;
        fetching.end_transfer();

        let counts = fetching.record.prompt;
        let computed = counts.length.saturating_sub(counts.cached);
        let result = match attempt {
            Ok(Some(answer)) if answer.status().is_success() => match computed > counts.cached {
                true => FetchResult::SourceComputed,
                false => FetchResult::Ok,
            },
            Ok(_) => FetchResult::Failed,
            Err(failure) if matches!(failure.error.fault, Fault::Late(_)) => FetchResult::TimedOut,
            Err(failure) => {
                failure.log(
                    fetching.record.id,
                    request.client_id(),
                    Some(input),
                    &request.context,
                );
                FetchResult::Failed
            }
        };
        let has_prefix = matches!(result, FetchResult::Ok | FetchResult::SourceComputed);
        let (role, took) = (advice.source.view.role(), began.elapsed());
        let sample = FetchSample {
            took: advice.cost(took, has_prefix),
            computed_on_decode: (role == Role::Decode && counts.length > 0).then_some(computed),
            ..sample
        };
        let placement = &mut prefill.placement;
        request
            .context
            .router()
            .estimates
            .note_fetch(&placement.slot, sample);
        metrics::counter!(series::PREFIX_FETCHES, "source" => role.name(), "result" => result.label()).increment(1);
        metrics::histogram!(series::PREFIX_FETCH_DURATION).record(took);

        if has_prefix {
            (placement.reason, placement.cached, placement.predicted_hits) =
                (Reason::Fetch, advice.cached, counts.length);
            self.record.prefill = Some(placement.clone());
            prefill.cost = rest;
            *load = prefill.reserve();
        }
    }
}
