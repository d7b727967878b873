//! Limits how many requests are served at once, how many may wait for that, and how fast new ones
//! are let in.

use std::{
    sync::{Arc, Mutex},
    time::Duration,
};

use tokio::{
    sync::{OwnedSemaphorePermit, Semaphore},
    time::{Instant, timeout},
};

use crate::{config::Limits, error::Error, util::lock};

const FULL: Error =
    Error::Overloaded("--max-concurrent-requests are running and the queue is full");

pub(crate) struct Admission {
    running: Arc<Semaphore>,
    queue: Semaphore,
    queue_size: usize,
    queue_timeout: Duration,
    rate: Option<RateLimit>,
}

impl Admission {
    pub fn new(limits: &Limits) -> Self {
        let queue_size = limits.queue_size as usize;
        Self {
            running: Arc::new(Semaphore::new(limits.max_concurrent_requests as usize)),
            queue: Semaphore::new(queue_size),
            queue_size,
            queue_timeout: limits.queue_timeout,
            rate: limits.rate_limit_tokens_per_second.map(RateLimit::new),
        }
    }

    pub fn queued(&self) -> usize {
        self.queue_size - self.queue.available_permits()
    }

    /// Refuses a request that could not be admitted now, before any of its body is read. This
    /// reserves nothing.
    pub fn check_for_room(&self) -> Result<(), Error> {
        if let Some(rate) = &self.rate
            && !rate.take(Instant::now())
        {
            return Err(Error::Overloaded("over --rate-limit-tokens-per-second"));
        }
        match self.running.available_permits() + self.queue.available_permits() {
            0 => Err(FULL),
            _ => Ok(()),
        }
    }

    pub async fn admit(&self) -> Result<OwnedSemaphorePermit, Error> {
        if let Ok(permit) = self.running.clone().try_acquire_owned() {
            return Ok(permit);
        }
        let _place_in_queue = self.queue.try_acquire().map_err(|_| FULL)?;
        match timeout(self.queue_timeout, self.running.clone().acquire_owned()).await {
            Ok(Ok(permit)) => Ok(permit),
            _ => Err(Error::Overloaded(
                "no turn came within --queue-timeout-secs",
            )),
        }
    }
}

/// A token bucket that holds one second's worth.
struct RateLimit {
    interval: Duration,
    /// When the bucket will be full again.
    full_at: Mutex<Instant>,
}

impl RateLimit {
    fn new(per_second: u32) -> Self {
        Self {
            interval: Duration::from_secs(1) / per_second,
            full_at: Mutex::new(Instant::now()),
        }
    }

    fn take(&self, now: Instant) -> bool {
        let mut full_at = lock(&self.full_at);
        let then = now.max(*full_at) + self.interval;
        let allowed = then <= now + Duration::from_secs(1);
        if allowed {
            *full_at = then;
        }
        allowed
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_bucket_holds_one_second_and_refills_evenly() {
        let limit = RateLimit::new(10);
        let start = Instant::now();
        let granted = |millis| {
            (0..100)
                .filter(|_| limit.take(start + Duration::from_millis(millis)))
                .count()
        };
        assert_eq!([granted(0), granted(350), granted(60_000)], [10, 3, 10]);
    }
}
