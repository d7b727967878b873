//! Clients of the Services. Like kube-proxy, they choose among the ready endpoints that the
//! EndpointSlice controller publishes, and hear of each change a little late.

use std::{
    cell::{Cell, RefCell},
    collections::{BTreeSet, HashMap, VecDeque},
    net::SocketAddr,
    time::Duration,
};

use futures_util::future::join_all;
use tokio::time::{Instant, sleep};

use super::control_plane::ControlPlane;
use crate::support::*;

const SLICES: &str = "/apis/discovery.k8s.io/v1/namespaces/serving/endpointslices";
/// This is within the chart's `shutdownDelaySeconds`.
const DELAY: Duration = Duration::from_secs(2);
const POLL_EVERY: Duration = Duration::from_millis(100);
const CLIENTS: usize = 16;
/// The longest stream takes a second.
const MAX_TOKENS: u64 = 50;

/// The first request that fails panics.
#[derive(Default)]
pub struct Load {
    ready: RefCell<BTreeSet<SocketAddr>>,
    served: RefCell<HashMap<SocketAddr, u64>>,
    /// The least number of ready endpoints since a test last set this.
    pub fewest_ready: Cell<usize>,
}

fn ready_endpoints(slices: &[Value]) -> BTreeSet<SocketAddr> {
    let mut ready = BTreeSet::new();
    for slice in slices {
        for endpoint in slice["endpoints"].as_array().into_iter().flatten() {
            if endpoint["conditions"]["ready"] == true {
                let host = endpoint["addresses"][0].as_str().unwrap();
                ready.insert(
                    format!("{host}:{}", slice["ports"][0]["port"])
                        .parse()
                        .unwrap(),
                );
            }
        }
    }
    ready
}

impl Load {
    /// Never returns.
    pub async fn run(&self, api: &ControlPlane) {
        let clients = join_all((0..CLIENTS).map(|_| self.send_requests()));
        tokio::join!(self.follow_endpoints(api), clients);
    }

    async fn follow_endpoints(&self, api: &ControlPlane) {
        let mut changes = VecDeque::new();
        loop {
            let ready = ready_endpoints(&api.list(SLICES).await);
            changes.push_back((Instant::now() + DELAY, ready));
            while let Some((_, ready)) = changes.pop_front_if(|(due, _)| *due <= Instant::now()) {
                self.fewest_ready.update(|fewest| fewest.min(ready.len()));
                self.ready.replace(ready);
            }
            sleep(POLL_EVERY).await;
        }
    }

    async fn send_requests(&self) {
        loop {
            let chosen = fastrand::choice(self.ready.borrow().iter().copied());
            let Some(endpoint) = chosen else {
                sleep(POLL_EVERY).await;
                continue;
            };
            let tokens = fastrand::u64(1..=MAX_TOKENS);
            let body = request_body(
                Api::Completions,
                &fastrand::u64(..).to_string(),
                tokens,
                true,
            );
            let send = async {
                Client::connect(endpoint)
                    .await?
                    .send(COMPLETIONS, &[], body.to_string())
                    .await
            };
            let reply = send
                .await
                .unwrap_or_else(|error| panic!("the ready endpoint {endpoint}: {error}"));
            let generated = reply.generated().await;
            assert_eq!(
                (generated.text, generated.ending),
                (
                    expected_text(Api::Completions, &body, tokens),
                    Ending::Finished
                )
            );
            *self.served.borrow_mut().entry(endpoint).or_default() += 1;
        }
    }

    /// Waits until the ready endpoints are exactly these, and each has served some more requests.
    pub async fn until_served_by(&self, endpoints: BTreeSet<SocketAddr>) {
        eventually(
            &format!("the ready endpoints are {endpoints:?}"),
            async || *self.ready.borrow() == endpoints,
        )
        .await;
        let served = |endpoint| self.served.borrow().get(endpoint).copied().unwrap_or(0);
        let before: Vec<_> = endpoints.iter().map(served).collect();
        eventually("each endpoint has served requests", async || {
            endpoints
                .iter()
                .zip(&before)
                .all(|(endpoint, before)| served(endpoint) >= before + 5)
        })
        .await;
    }

    pub fn total_served(&self) -> u64 {
        self.served.borrow().values().sum()
    }
}
