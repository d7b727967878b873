//! Runs one simulated worker until it is killed.

use std::{thread::sleep, time::Duration};

use clap::Parser;
use pdproxy_testkit::{
    harness::raise_file_limit,
    sim::{Sim, SimConfig},
};

fn main() -> anyhow::Result<()> {
    raise_file_limit();
    let sim = Sim::start(SimConfig::parse())?;
    loop {
        sleep(Duration::from_millis(200));
        for violation in sim.observed().take_violations() {
            eprintln!("pdproxy-sim: {violation}");
        }
    }
}
