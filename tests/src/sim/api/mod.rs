//! The API server: routes, requests and answers.

pub mod generate;
pub mod http;
pub mod metrics;
pub mod output;
pub mod paced;
pub mod probe;
pub mod reply;
pub mod request;
pub mod routes;
pub mod sequence;
pub mod sglang;
