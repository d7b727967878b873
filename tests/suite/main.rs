//! Black-box tests: the built binary, simulated workers and real sockets.

mod access;
mod bodies;
mod chaos;
mod cleanup;
mod discovery;
mod ejection;
mod handoff;
mod kernel;
mod limits;
mod network;
mod process;
mod python;
mod retries;
mod routes;
mod streams;
mod support;
mod takeover;
mod versions;
mod xdp;
