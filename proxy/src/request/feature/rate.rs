//! Holds requests to `--rate-limit-tokens-per-second`.

use hyper::http::request::Parts;
use tokio::time::Instant;

use super::chosen::Feature;
use crate::{
    error::{Error, Outcome},
    request::{kind::Forward, report::Report, state::Request},
};

pub(super) struct RateLimiting;

impl Feature for RateLimiting {
    fn admit(&self, request: &mut Request, _: &Forward, _: &Parts) -> Result<(), Error> {
        request
            .context
            .shared
            .scheduler
            .rate
            .take(request.tenant.as_deref(), Instant::now())?;
        request.has_taken_rate = true;
        Ok(())
    }

    /// A request that another limit has refused takes nothing.
    fn settle(&self, request: &mut Request, report: &Report) {
        let was_sent = report
            .first
            .as_ref()
            .is_some_and(|record| record.first_attempt.is_some());
        if request.has_taken_rate
            && !was_sent
            && matches!(report.outcome(), Outcome::Overloaded | Outcome::Unavailable)
        {
            request
                .context
                .shared
                .scheduler
                .rate
                .give_back(request.tenant.as_deref());
        }
    }
}
