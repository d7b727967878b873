//! A simulated vLLM worker, and the harness for pdproxy's tests and benchmarks.
//!
//! None of this shares code with the proxy, so that a mistake there cannot hide by being repeated.

pub mod bench;
pub mod chaos;
pub mod harness;
pub mod sim;
pub mod traffic;
pub mod upgrade;
