//! Builds a fleet with no servers behind it, for unit tests and benchmarks.

use std::sync::Arc;

use super::{Fleet, WorkerSpec};
use crate::{config::Config, endpoint::Endpoint, role::Role};

impl Fleet {
    /// Healthy workers that serve whole requests.
    pub fn example(flags: &str, workers: u16, ranks: u16) -> Self {
        let fleet = Self::new(Arc::new(Config::for_plain_workers(flags)), None);
        (0..workers)
            .for_each(|index| fleet.add_example(&format!("10.0.0.1:{}", 8000 + index), ranks));
        fleet
    }

    pub fn add_example(&self, address: &str, ranks: u16) {
        let endpoint = Endpoint::parse(address, false).expect("an address");
        let worker = self
            .add(WorkerSpec::new(Role::Regular, endpoint, ranks), Vec::new())
            .expect("it fits");
        self.probed(&worker, Ok(()));
    }
}
