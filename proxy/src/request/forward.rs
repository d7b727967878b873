//! Takes a request from its head to its response: reads the body, waits for a permit, has the
//! exchange get an answer, and chooses the body that will relay it.

use std::{
    cell::{Cell, RefCell},
    rc::Rc,
};

use bytes::Bytes;
use http_body_util::Either;
use hyper::{Response, http::request::Parts};

use super::{
    input::{Forward, Input},
    response::ResponseBody,
    tenancy,
    upload::{self, Upload},
};
use crate::{
    error::Error,
    generation::{Answer, AnswerBody, Exchange, RelayedBody, answer},
    stream::{
        KeepAlive, keep_alive,
        merge::{self, Merged},
        resume,
    },
};

/// The body that is sent to the client.
pub(crate) type ClientBody = Either<ResponseBody, Box<KeepAlive<ResponseBody>>>;

impl Exchange {
    /// Answers a request that goes to no worker.
    pub fn respond_locally(
        self: Box<Self>,
        result: Result<Response<Bytes>, Error>,
    ) -> Response<ClientBody> {
        let answer = result.map(|response| response.map(AnswerBody::from));
        RelayedBody::respond(self, answer).map(|body| Either::Left(ResponseBody::Relayed(body)))
    }

    /// Has workers answer the request, and returns once the response's head is known.
    pub async fn forward(
        mut self: Box<Self>,
        how: Forward,
        head: Parts,
        upload: &mut Upload,
    ) -> Response<ClientBody> {
        self.record.is_forwarded = true;
        let request = match self.read_request(how, head, upload).await {
            Ok(request) => request,
            Err(error) => return self.respond_locally(Err(error)),
        };
        let keep_alive = self.context.config.deadlines.sse_keep_alive();
        match keep_alive.filter(|_| request.streams) {
            None => self.serve(request).await.map(Either::Left),
            Some(period) => {
                let (id, sent_head) = (self.record.request_id(), Rc::<Cell<bool>>::default());
                self.sent_early_head = Some(sent_head.clone());
                keep_alive::respond(Box::pin(self.serve(request)), period, id, &sent_head).await
            }
        }
    }

    async fn read_request(
        &mut self,
        how: Forward,
        head: Parts,
        upload: &mut Upload,
    ) -> Result<Rc<Input>, Error> {
        let (shared, config) = (&self.context.shared, &self.context.config);
        if let Some(tracer) = &shared.tracer {
            self.record.start_span(tracer, &head);
        }
        shared.admission.check_for_room()?;
        let tenant = self.record.tenant.as_ref();
        let open_request = tenancy::admit(&config.tenancy, tenant, &how)?;
        if !matches!(how, Forward::Untouched { .. }) {
            upload::check_is_uncompressed(&head.headers)?;
        }
        let bytes = upload.read(&shared.uploads).await?;
        let uses_sessions =
            shared.planner.router.uses_sessions() || self.context.fleet.snapshot().has_groups;
        let mut request = Input::parse(how, head, bytes, uses_sessions, config).await?;
        if (self.gateway_choice.as_ref()).is_some_and(|choice| choice.prefill.is_none()) {
            request.check_is_no_mooncake_leg(config)?;
        }
        if let Some(tenant) = tenant.filter(|_| config.tenancy.tenants_file.is_some()) {
            tenancy::apply(tenant, &mut request)?;
        }
        if open_request.is_some() || (config.telemetry.access_log && request.how.uses_engine()) {
            let meter = tenancy::start_meter(&self.context, open_request, &mut request);
            self.record.meter = Some(Rc::new(RefCell::new(meter)));
        }
        Ok(Rc::new(request.ready_to_resume(config)))
    }

    async fn serve(mut self: Box<Self>, request: Rc<Input>) -> Response<ResponseBody> {
        let meter = self.record.meter.clone();
        let mut result = match self.admit().await {
            Err(error) => Err(error),
            Ok(()) if merge::may_split(&self, &request) => {
                match Box::pin(merge::serve(&mut self, &request)).await {
                    Ok(Merged::Stream(stream)) => {
                        return stream.respond(self).map(|body| body.metered(meter));
                    }
                    Ok(Merged::Whole(answer)) => Ok(answer),
                    Err(error) => Err(error),
                }
            }
            Ok(()) => self.answer(&request).await,
        };
        if let (Forward::Models, Some(tenant), Ok(list)) =
            (&request.how, &self.record.tenant, &mut result)
        {
            tenancy::hide_other_models(tenant, list);
        }
        let result = self.fit_early_head(&request, result);
        RelayedBody::respond(self, result)
            .map(|body| resume::if_possible(body, request).metered(meter))
    }

    /// If the client has its 200 already, anything but a stream must become an error event.
    fn fit_early_head(
        &mut self,
        request: &Input,
        result: Result<Answer, Error>,
    ) -> Result<Answer, Error> {
        let Some(api) = request.api().filter(|_| self.has_sent_early_head()) else {
            return result;
        };
        if result
            .as_ref()
            .is_ok_and(|answer| answer.body().is_event_stream())
        {
            return result;
        }
        let (outcome, event) = answer::failure_event(api, result, self.record.request_id());
        self.record.outcome = Some(outcome);
        Ok(Response::new(event.into()))
    }
}
