//! Black-box tests: the built binary, simulated workers and real sockets.

mod cluster;
mod failures;
mod observing;
mod operating;
mod pairing;
mod placement;
mod requests;
mod rollout;
mod sglang;
mod sharing;
mod shipping;
mod sidecar;
mod streams;
mod support;
mod system;
mod workers;
