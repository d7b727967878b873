//! Takes a request from its head to its response, from top to bottom.
//!
//! ```text
//! read the body -> wait for a permit -> run a generation -> apply the stages -> respond
//! ```

use std::rc::Rc;

use hyper::{Response, http::request::Parts};

use super::{ClientBody, Forward, Input, Request, Upload, check_is_uncompressed, fan_out};
use crate::{
    error::Error,
    generation::{Answer, Generation},
    stream::{Served, Stages, merge::list},
};

/// Has workers answer the request, and returns once the response's head is known.
pub(crate) async fn forward(
    mut request: Request,
    how: Forward,
    head: Parts,
    upload: &mut Upload,
) -> Response<ClientBody> {
    request.is_forwarded = true;
    request.context.metrics.request_arrived();
    let input = read(&mut request, how, head, upload).await;
    let request = Rc::new(request);
    let served = match input {
        Ok(input) => (request.context.serve)(request.clone(), input).await,
        Err(error) => Err(error),
    };
    ClientBody::respond(request, served)
}

async fn read(
    request: &mut Request,
    how: Forward,
    head: Parts,
    upload: &mut Upload,
) -> Result<Rc<Input>, Error> {
    let context = request.context.clone();
    for feature in &context.features {
        feature.admit(request, &how, &head)?;
    }
    context.scheduler().check_for_room(request)?;
    if !matches!(how, Forward::Untouched { .. }) {
        check_is_uncompressed(&head.headers)?;
    }
    let bytes = upload.read(&context.uploads, request.charge()).await?;
    let mut input = Input::parse(how, head, bytes, &context).await?;
    request.mode.check(&input)?;
    for feature in &context.features {
        feature.prepare(request, &mut input)?;
    }
    Ok(Rc::new(input))
}

pub(crate) async fn serve(request: Rc<Request>, input: Rc<Input>) -> Served {
    // This comes after the upload, so that a slow client holds no permit.
    request.context.scheduler().until_permit(&request).await?;
    request.context.retry_budget.refill_for_a_request();
    // The futures of rare routes are boxed, so that common requests need no room for them.
    if matches!(input.how, Forward::All(_) | Forward::Models) {
        Box::pin(fan_out::serve(&request, &input)).await
    } else if list::may_split(&request, &input) {
        Box::pin(list::serve_list(&request, &input)).await
    } else {
        serve_prompt(&request, &input, Generation::first(&request)).await
    }
}

pub(crate) async fn serve_prompt(
    request: &Rc<Request>,
    input: &Rc<Input>,
    mut generation: Box<Generation>,
) -> Served {
    let mut stages = Stages::new(request, input);
    let running = Running {
        generation: &mut generation,
        stages: &mut stages,
        input,
    };
    let answer = running.until_answer().await;
    stages.apply(answer, generation)
}

/// A generation that has no answer yet. However that ends, the request and the stages learn how far it came.
struct Running<'a> {
    generation: &'a mut Generation,
    stages: &'a mut Stages,
    input: &'a Rc<Input>,
}

impl Running<'_> {
    async fn until_answer(self) -> Result<Answer, Error> {
        let result = self.generation.run(self.input).await;
        if self.input.api().is_some() {
            let (request, record) = (&self.generation.request, &self.generation.record);
            let error = result.as_ref().err();
            request.report().note_answer(request, record, error);
        }
        result
    }
}

impl Drop for Running<'_> {
    fn drop(&mut self) {
        self.generation.end_transfer();
        let (request, record) = (&self.generation.request, &self.generation.record);
        request
            .report()
            .note_attempts(record, self.input.api().is_some());
        self.stages.note(record);
    }
}
