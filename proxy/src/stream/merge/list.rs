//! Splits a list, and answers each of its prompts.

use std::rc::Rc;

use hyper::Response;

use super::{events::merge_streams, whole::merge_answers};
use crate::{
    body::{Api, Parts},
    error::{Error, Fault},
    generation::Generation,
    observe::Span,
    request::{Input, Request, forward},
    stream::{Content, Served},
};

pub(super) const WRONG_KIND: &str = "another kind of answer than was asked for";

/// What the generations of one list have in common.
pub(super) struct List {
    pub request: Rc<Request>,
    input: Rc<Input>,
    pub api: Api,
    pub parts: Parts,
    span: Option<Box<Span>>,
}

/// A worker's refusal, or the proxy's error. It fails the whole list.
pub(super) type Failure = Box<Served>;

/// Without a prefill worker, decode still serves the whole list. But the answer to a batch of `/generate` has no
/// total of its tokens, so that is always split.
pub(crate) fn may_split(request: &Request, input: &Input) -> bool {
    let Some((api, body)) = input.generation() else {
        return false;
    };
    let has_prefill = || request.mode.has_prefill(&request.context, input);
    (body.has_separable_prompts(api) && (api == Api::NativeGenerate || has_prefill()))
        || splits_choices(request, input)
}

fn splits_choices(request: &Request, input: &Input) -> bool {
    input.generation().is_some_and(|(api, body)| {
        body.has_separable_choices(api)
            && (api == Api::NativeGenerate || request.mode.splits_choices(&request.context, input))
    })
}

pub(crate) async fn serve_list(request: &Rc<Request>, input: &Rc<Input>) -> Served {
    let parts = input.parts(splits_choices(request, input)).await?;
    let Some((api, parts)) = input.api().zip(parts) else {
        return forward::serve_prompt(request, input, Generation::first(request)).await;
    };
    let context = &request.context;
    context
        .shared
        .scheduler
        .slots
        .admit_list(request.tenant.as_deref())?;
    request.report().begin_list(request);
    let waiting = &context.metrics.waiting;
    let _waiting = waiting.enter(input.awaiting(), request.arrived);
    let span = request.span.as_ref().map(|span| span.part("prompts"));
    let list = List {
        request: request.clone(),
        input: input.clone(),
        api,
        parts,
        span,
    };
    let merged = if input.streams {
        merge_streams(list).await
    } else {
        merge_answers(list).await
    };
    let served = merged.or_else(|failure| *failure);
    request.report().end_list(request, &served);
    served
}

impl List {
    pub async fn answer(&self, index: usize) -> Result<Response<Content>, Failure> {
        let request = &self.request;
        let body = self.parts.body_of(index);
        let mut charge = request.charge();
        charge.add(body.len()).map_err(Err)?;
        let body = charge.attach(body.into());
        let input = Rc::new(self.input.with_body(body).await.map_err(Err)?);
        let span = self.span.as_ref().map(|span| span.part("prompt"));
        match forward::serve_prompt(request, &input, Generation::another(request, span)).await {
            Ok(answer) if answer.status().is_success() => Ok(answer),
            failure => Err(failure.into()),
        }
    }
}

pub(super) fn unusable(what: &'static str) -> Failure {
    Err(Error::of_decode(Fault::Unusable(what))).into()
}
