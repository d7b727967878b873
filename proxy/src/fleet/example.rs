//! Builds a fleet with no servers behind it, for unit tests and benchmarks.

use std::sync::Arc;

use crate::{
    config::command_line::Config,
    fleet::{registry::table::Fleet, worker::spec::WorkerSpec},
    net::endpoint::Endpoint,
    role::Role,
};

impl Fleet {
    /// Healthy workers that serve whole requests.
    pub fn example(flags: &str, workers: u16, ranks: u16) -> Self {
        let fleet = Self::new(Arc::new(Config::for_plain_workers(flags)), None);
        for port in 8000..8000 + workers {
            fleet.add_example(Role::Regular, &format!("10.0.0.1:{port}"), ranks);
        }
        fleet
    }

    pub fn add_example(&self, role: Role, address: &str, ranks: u16) {
        let endpoint = Endpoint::parse(address, false).expect("an address");
        let worker = self
            .add(WorkerSpec::new(role, endpoint, ranks), Vec::new())
            .expect("it fits");
        self.probed(&worker, Ok(()));
    }
}
