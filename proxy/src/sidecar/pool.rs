//! Holds the addresses and names of the InferencePool's pods, which alone may be sent prompts.

use std::{collections::HashSet, time::Duration};

use tokio::{sync::watch, time::timeout};

use crate::{error::Error, net::Host};

/// How long a request waits for the first listing.
const LISTING_WAIT: Duration = Duration::from_secs(5);

/// It holds `None` until the API server has answered.
#[derive(Clone, Default)]
pub(crate) struct PoolPods(watch::Sender<Option<HashSet<Host>>>);

impl PoolPods {
    pub fn set(&self, hosts: HashSet<Host>) {
        self.0.send_replace(Some(hosts));
    }

    pub(super) fn contains(&self, host: &Host) -> bool {
        let hosts = self.0.borrow();
        hosts.as_ref().is_some_and(|hosts| hosts.contains(host))
    }

    pub(super) async fn until_listed(&self) -> Result<(), Error> {
        if self.0.borrow().is_some() {
            return Ok(());
        }
        let listed = async { drop(self.0.subscribe().wait_for(Option::is_some).await) };
        let late = "the API server has not listed the InferencePool's pods yet";
        let waited = Box::pin(timeout(LISTING_WAIT, listed)).await;
        waited.map_err(|_| Error::Unavailable(late.into()))
    }
}
