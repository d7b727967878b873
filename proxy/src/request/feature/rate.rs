//! Holds requests to `--rate-limit-tokens-per-second`.

use hyper::http::request::Parts;
use tokio::time::Instant;

use crate::{
    error::{Error, Outcome},
    request::{Feature, Forward, Request, report::Report},
};

/// It has the requests that are let in each second.
pub(super) struct RateLimiting(pub u32);

impl Feature for RateLimiting {
    fn admit(&self, request: &mut Request, _: &Forward, _: &Parts) -> Result<(), Error> {
        let rate = &request.context.scheduler().rate;
        rate.take(self.0, request.tenant.as_deref(), Instant::now())?;
        request.has_taken_rate = true;
        Ok(())
    }

    /// A request that another limit has refused takes nothing.
    fn settle(&self, request: &mut Request, report: &Report) {
        let first_attempt = report.first.as_ref().and_then(|first| first.first_attempt);
        let is_refused = matches!(report.outcome(), Outcome::Overloaded | Outcome::Unavailable);
        if request.has_taken_rate && first_attempt.is_none() && is_refused {
            let rate = &request.context.scheduler().rate;
            rate.give_back(request.tenant.as_deref());
        }
    }
}
