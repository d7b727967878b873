//! Splits a list, and answers each of its prompts.

use std::rc::Rc;

use hyper::Response;

use super::{events::merge_streams, whole::merge_answers};
use crate::{
    body::PromptList,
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
    pub prompts: PromptList,
    span: Option<Box<Span>>,
}

/// A worker's refusal, or the proxy's error. It fails the whole list.
pub(super) type Failure = Box<Served>;

/// Without a prefill worker, decode still serves the whole list.
pub(crate) fn may_split(request: &Request, input: &Input) -> bool {
    input.has_separable_prompts() && request.mode.has_prefill(&request.context, input)
}

pub(crate) async fn serve_list(request: &Rc<Request>, input: &Rc<Input>) -> Served {
    let Some(prompts) = input.prompt_list().await? else {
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
        prompts,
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
        let body = self.prompts.body_of(index).concat();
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
