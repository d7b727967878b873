//! Finds out where each of a worker's ranks publishes its events.

use std::{collections::BTreeMap, sync::Arc};

use serde::Deserialize;
use serde_json::Value;

use crate::{
    config::{Config, EventSource, ZmqAddress},
    fleet::Worker,
    net::{Endpoint, Host},
    upstream::Upstream,
};

/// One for each rank, in order. The result is `None` if asking again might get an answer.
pub(super) async fn find(
    config: &Config,
    upstream: &Upstream,
    worker: &Arc<Worker>,
) -> Option<Vec<Option<EventSource>>> {
    let answer = upstream.get_json(worker, "/kv_event_sources", &config.health);
    Some(read(answer.await?, &worker.spec.endpoint))
}

fn read(answer: Value, worker: &Endpoint) -> Vec<Option<EventSource>> {
    #[derive(Deserialize)]
    struct Settings {
        endpoint: Option<String>,
        replay_endpoint: Option<String>,
    }
    let address = |text: Option<String>| {
        let mut address = ZmqAddress::parse(&text?, worker).ok()?;
        // The worker's loopback is not ours.
        if matches!(address.host, Host::Ip(ip) if ip.is_loopback()) {
            address.host = worker.host.clone();
        }
        Some(address)
    };
    let ranks: BTreeMap<u32, Settings> = serde_json::from_value(answer).unwrap_or_default();
    let source = |settings: Settings| {
        Some(EventSource {
            publisher: address(settings.endpoint)?,
            replay: address(settings.replay_endpoint),
        })
    };
    ranks.into_values().map(source).collect()
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn ranks_are_in_numeric_order_and_only_usable_addresses_are_kept() {
        let answer = json!({
            "9": {"endpoint": "tcp://*:5566", "replay_endpoint": "tcp://127.0.0.1:5666"},
            "10": {"endpoint": "tcp://192.0.2.2:5567", "replay_endpoint": null},
            "11": {"endpoint": "ipc:///events"},
            "12": {"endpoint": "tcp://169.254.0.1:80"},
        });
        let address = |host: &str, port| ZmqAddress {
            host: host.parse().unwrap(),
            port,
        };
        let first = EventSource {
            publisher: address("worker", 5566),
            replay: Some(address("worker", 5666)),
        };
        let second = EventSource {
            publisher: address("192.0.2.2", 5567),
            replay: None,
        };
        let worker = Endpoint::from_url("http://worker:8000").unwrap();
        assert_eq!(
            read(answer, &worker),
            [Some(first), Some(second), None, None]
        );
    }
}
