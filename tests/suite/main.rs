//! Black-box tests: the built binary, simulated workers and real sockets.

mod access;
mod bodies;
mod chaos;
mod cleanup;
mod connectors;
mod discovery;
mod ejection;
mod handoff;
mod kernel;
mod limits;
mod migrating;
mod network;
mod process;
mod prometheus;
mod python;
mod retries;
mod routes;
mod stored;
mod streams;
mod support;
mod takeover;
mod versions;
mod wide;
mod worker_api;
mod xdp;
