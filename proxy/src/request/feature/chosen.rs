//! Lists the features that flags turn on. One that is off is not in the list, so it costs a request
//! nothing and is no branch on its path.

use std::rc::Rc;

use futures_util::future::LocalBoxFuture;
use hyper::http::request::Parts;

use super::{
    access_log::AccessLog,
    bill::Metering,
    rate::RateLimiting,
    tenancy::{TenantLimits, TenantScopes},
    trace::Tracing,
};
use crate::{
    config::Config,
    error::Error,
    observe::Tracer,
    request::{Forward, Input, Request, forward, report::Report},
    stream::{
        Served, Stage,
        early::{self, AfterEarlyToken},
        keep_alive,
        resume::Resuming,
    },
};

/// Each method is a point in a request's life, in this order.
pub(crate) trait Feature {
    /// Before the body is read. A limit that needs no body belongs here.
    fn admit(&self, _request: &mut Request, _how: &Forward, _head: &Parts) -> Result<(), Error> {
        Ok(())
    }

    fn prepare(&self, _request: &mut Request, _input: &mut Input) -> Result<(), Error> {
        Ok(())
    }

    /// For each of the request's prompts.
    fn stage(&self, _request: &Rc<Request>, _input: &Rc<Input>) -> Option<Box<dyn Stage>> {
        None
    }

    fn settle(&self, _request: &mut Request, _report: &Report) {}
}

pub(crate) type Serve = Box<dyn Fn(Rc<Request>, Rc<Input>) -> LocalBoxFuture<'static, Served>>;

pub(crate) fn features(config: &Config, tracer: Option<&Tracer>) -> Vec<Box<dyn Feature>> {
    fn on(is_on: bool, feature: impl Feature + 'static) -> Option<Box<dyn Feature>> {
        is_on.then(|| Box::new(feature) as _)
    }
    let (tenancy, logs) = (&config.tenancy, config.telemetry.access_log);
    let rate = config.limits.rate_limit_tokens_per_second;
    let features = [
        tracer.and_then(|tracer| on(true, Tracing(tracer.clone()))),
        on(tenancy.counts_tokens(), TenantLimits),
        rate.and_then(|rate| on(true, RateLimiting(rate))),
        on(tenancy.tenants_file.is_some(), TenantScopes),
        on(sends_early(config), AfterEarlyToken),
        on(config.retries.resume_streams, Resuming),
        on(tenancy.counts_tokens() || logs, Metering),
        on(logs, AccessLog),
    ];
    features.into_iter().flatten().collect()
}

fn sends_early(config: &Config) -> bool {
    config.routing.early_first_token && config.workers.disaggregated
}

/// Keep-alives and prefill's token come before there is an answer, so they wrap all of the work on it.
pub(crate) fn serve(config: &Config) -> Serve {
    let inner: Serve = match sends_early(config) {
        true => Box::new(|request, input| Box::pin(early::serve(request, input))),
        false => Box::new(|request, input| Box::pin(forward::serve(request, input))),
    };
    let Some(period) = config.deadlines.sse_keep_alive() else {
        return inner;
    };
    Box::new(move |request, input| {
        let api = input.api().filter(|_| input.streams);
        Box::pin(keep_alive::serve(
            request.clone(),
            api,
            inner(request, input),
            period,
        ))
    })
}
