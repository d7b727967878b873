//! Handles failed calls to the API server: counts them, logs a few, and backs off before the next.

use std::{error::Error, iter::successors, time::Duration};

use backon::{BackoffBuilder, ExponentialBackoff, ExponentialBuilder};
use futures_util::{FutureExt, Stream, StreamExt};
use tokio::time::{Instant, sleep_until};
use tracing::warn;

use crate::{cluster::leases::record, fleet::Fleet, observe::series};

/// The time limit for any call except a watch.
pub(crate) const CALL_TIMEOUT: Duration = Duration::from_secs(10);
/// The most events that are applied together, so that they cost one new snapshot of the fleet.
const MAX_BATCH: usize = 1024;
const FIRST_PAUSE: Duration = Duration::from_secs(1);
/// A failure that comes this long after the last pause belongs to a new outage.
const RESET_BACKOFF_AFTER: Duration = CALL_TIMEOUT.saturating_mul(2);
const LOG_EVERY: Duration = Duration::from_secs(30);

/// The recent failures of one kind of call.
pub(crate) struct CallFailures {
    operation: &'static str,
    logged_at: Option<Instant>,
    /// The end of the last pause, and the lengths of those to come.
    backoff: Option<(Instant, ExponentialBackoff)>,
}

impl CallFailures {
    pub fn new(operation: &'static str) -> Self {
        metrics::counter!(series::KUBERNETES_ERRORS, "operation" => operation).increment(0);
        Self {
            operation,
            logged_at: None,
            backoff: None,
        }
    }

    pub fn record(&mut self, error: impl Into<Box<dyn Error>>) {
        metrics::counter!(series::KUBERNETES_ERRORS, "operation" => self.operation).increment(1);
        if self.logged_at.is_none_or(|at| at.elapsed() > LOG_EVERY) {
            self.logged_at = Some(Instant::now());
            warn!(
                "Kubernetes: {} failed, and known workers go on serving: {}",
                self.operation,
                with_first_cause(&*error.into())
            );
        }
    }

    /// Records a failure and waits. In a long outage, the pauses grow to about the time between
    /// two renewals of a Lease.
    pub async fn back_off(&mut self, error: impl Into<Box<dyn Error>>, fleet: &Fleet) {
        self.record(error);
        let longest = record::period(fleet.daemons.count());
        sleep_until(self.next_attempt(Instant::now(), longest)).await;
    }

    fn next_attempt(&mut self, now: Instant, longest: Duration) -> Instant {
        let mut pauses = match self.backoff.take() {
            Some((ended, pauses)) if now < ended + RESET_BACKOFF_AFTER => pauses,
            // Jitter adds up to 100%, so each pause is 0.75 to 1.5 times its nominal length.
            _ => ExponentialBuilder::new()
                .with_min_delay(FIRST_PAUSE * 3 / 4)
                .with_max_delay(longest * 3 / 4)
                .with_jitter()
                .without_max_times()
                .build(),
        };
        let at = now + pauses.next().unwrap_or(longest);
        self.backoff = Some((at, pauses));
        at
    }

    /// Returns the next events of a watch. The watch resumes by itself after an error.
    pub async fn next_batch<T, E: Error + 'static>(
        &mut self,
        events: &mut (impl Stream<Item = Result<T, E>> + Unpin),
        fleet: &Fleet,
    ) -> Vec<T> {
        let mut batch = Vec::new();
        let mut next = events.next().await;
        while let Some(Ok(event)) = next {
            batch.push(event);
            if batch.len() == MAX_BATCH {
                return batch;
            }
            next = events.next().now_or_never().flatten();
        }
        match next {
            Some(Err(error)) if batch.is_empty() => self.back_off(error, fleet).await,
            Some(Err(error)) => self.record(error),
            _ => {}
        }
        batch
    }
}

/// The client says only "client error (Connect)", whether the port is closed or the certificate is wrong.
fn with_first_cause(error: &(dyn Error + 'static)) -> String {
    let text = error.to_string();
    let causes = successors(error.source(), |&cause| cause.source());
    match causes.last().map(ToString::to_string) {
        Some(cause) if !text.contains(&cause) => format!("{text}: {cause}"),
        _ => text,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn pauses_double_up_to_a_limit_and_start_again_after_an_outage() {
        let (mut failures, mut now) = (CallFailures::new("test"), Instant::now());
        for (quiet_secs, nominal) in [(0, 1.0), (0, 2.0), (10, 4.0), (0, 8.0), (0, 8.0), (21, 1.0)]
        {
            now += Duration::from_secs(quiet_secs);
            let next = failures.next_attempt(now, Duration::from_secs(8));
            let ratio = (next - now).as_secs_f64() / nominal;
            assert!((0.74..1.51).contains(&ratio), "{ratio} times {nominal} s");
            now = next;
        }
    }
}
