//! Decides whether a list is split, and how its answers are merged.

use std::rc::Rc;

use super::{parts::Parts, stream::MergedStream, whole};
use crate::{
    error::Error,
    generation::{Answer, Exchange},
    request::Input,
};

pub(crate) enum Merged {
    Stream(Box<MergedStream>),
    /// Also a refusal, or the answer to a list that was left whole after all.
    Whole(Answer),
}

/// Without a prefill worker, decode still serves the whole list.
pub(crate) fn may_split(exchange: &Exchange, request: &Input) -> bool {
    let has_prefill = || match &exchange.gateway_choice {
        Some(choice) => choice.prefill.is_some(),
        None => {
            let snapshot = exchange.context.fleet.snapshot();
            let eligible = snapshot.eligible_for(request.model().as_deref());
            !eligible.prefill.slots.is_empty()
        }
    };
    request.has_separable_prompts() && has_prefill()
}

pub(crate) async fn serve(exchange: &mut Exchange, request: &Rc<Input>) -> Result<Merged, Error> {
    let Some(list) = request.prompt_list().await? else {
        return exchange.answer(request).await.map(Merged::Whole);
    };
    let context = exchange.context.clone();
    if let Some((queue, tenant)) = context
        .shared
        .queue
        .as_ref()
        .zip(exchange.record.tenant.as_ref())
    {
        queue.check_for_room(tenant)?;
    }
    exchange.record.begin_list();
    let _waiting = context
        .metrics
        .waiting
        .enter(request.awaiting(), exchange.record.arrived);
    let parts = Parts::start(exchange, request.clone(), list);
    let merged = match request.streams {
        true => (MergedStream::open(parts).await)
            .map(|opened| opened.map_or_else(Merged::Whole, Merged::Stream)),
        false => whole::merge(parts, &context).await.map(Merged::Whole),
    };
    let has_token = matches!(merged, Ok(Merged::Stream(_)));
    exchange
        .record
        .measure_list(&context, has_token, merged.as_ref().err());
    merged
}
