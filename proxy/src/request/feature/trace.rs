//! Gives a request its span.

use hyper::http::request::Parts;

use crate::{
    error::Error,
    observe::{TRACEPARENT, Tracer},
    request::{Feature, Forward, Request, report::Report},
};

pub(super) struct Tracing(pub Tracer);

impl Feature for Tracing {
    fn admit(&self, request: &mut Request, _: &Forward, head: &Parts) -> Result<(), Error> {
        let name = format!("{} {}", head.method, request.route);
        request.span = self.0.request(name, head.headers.get(TRACEPARENT));
        Ok(())
    }

    fn settle(&self, request: &mut Request, report: &Report) {
        let Some(mut span) = request.span.take() else {
            return;
        };
        span.text("http.route", request.route);
        span.text("pdproxy.request_id", request.id);
        span.text("pdproxy.outcome", report.outcome().label());
        if let Some(tenant) = &request.tenant {
            span.text("pdproxy.tenant", &tenant.name);
        }
        if let Some(status) = report.status {
            span.number("http.response.status_code", status.as_u16());
        }
        let [prefill, decode] = report.describe_slots();
        prefill.inspect(|slot| span.text("pdproxy.prefill", slot));
        decode.inspect(|slot| span.text("pdproxy.decode", slot));
        if report.outcome().is_our_failure() {
            span.fail(report.outcome().label());
        }
    }
}
