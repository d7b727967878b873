//! Limits how fast requests are let in. The bucket holds one second's worth.

use std::sync::Mutex;

use tokio::time::Instant;

use super::{Tenant, bucket::TokenBucket};
use crate::{error::Error, util::lock};

#[derive(Default)]
pub(crate) struct RateLimit {
    bucket: Mutex<TokenBucket>,
}

impl RateLimit {
    pub fn take(
        &self,
        per_second: u32,
        tenant: Option<&Tenant>,
        now: Instant,
    ) -> Result<(), Error> {
        let (rate, mut bucket) = (f64::from(per_second), lock(&self.bucket));
        let ceiling = tenant.map_or(1.0, |tenant| {
            tenant.ceiling(|account, share| account.rate.used(rate * share, now) / rate)
        });
        let used = bucket.used(rate, now);
        if used + 1.0 > rate || used > rate * ceiling {
            return Err(Error::Overloaded("over --rate-limit-tokens-per-second"));
        }
        bucket.add(1.0);
        // Beyond this, a tenant that once had the rate to itself would be behind for long after.
        tenant.inspect(|tenant| {
            tenant.update(|account| {
                let room = rate - account.rate.used(0.0, now);
                account.rate.add(room.min(1.0));
            })
        });
        Ok(())
    }

    pub fn give_back(&self, tenant: Option<&Tenant>) {
        lock(&self.bucket).add(-1.0);
        tenant.inspect(|tenant| tenant.update(|account| account.rate.add(-1.0)));
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    #[test]
    fn the_bucket_holds_one_second_and_refills_evenly() {
        let (limit, start) = (RateLimit::default(), Instant::now());
        let granted = |millis| {
            let now = start + Duration::from_millis(millis);
            (0..100)
                .filter(|_| limit.take(10, None, now).is_ok())
                .count()
        };
        assert_eq!([granted(0), granted(350), granted(60_000)], [10, 3, 10]);
    }
}
