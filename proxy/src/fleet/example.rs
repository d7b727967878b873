//! Builds a fleet with no servers behind it, for unit tests and benchmarks.

use super::{Fleet, WorkerSpec, health::verdicts, registry::membership, snapshot::publisher};
use crate::{net::Endpoint, role::Role};

impl Fleet {
    /// Healthy workers that serve whole requests.
    #[cfg(any(test, feature = "benchmarks"))]
    pub fn example(flags: &str, workers: u16, ranks: u16) -> Self {
        let fleet = Self::new(crate::config::Config::for_plain_workers(flags).into(), None);
        for port in 8000..8000 + workers {
            fleet.add_example(Role::Regular, &format!("10.0.0.1:{port}"), ranks);
        }
        fleet
    }

    pub fn add_example(&self, role: Role, address: &str, ranks: u16) {
        let endpoint = Endpoint::parse(address, false).expect("an address");
        let worker =
            membership::add_worker(self, WorkerSpec::new(role, endpoint, ranks), Vec::new())
                .expect("it fits");
        verdicts::probed(self, &worker, Ok(()));
        publisher::rebuild(self);
    }

    /// The snapshot after all changes so far. No publisher runs here.
    #[cfg(test)]
    pub fn published(&self) -> std::sync::Arc<super::Snapshot> {
        publisher::rebuild(self);
        self.snapshot().clone()
    }
}
