//! Serves clients. Each shard accepts connections and finds each request's route. The proxy answers
//! some routes itself, and hands the others to an exchange.

mod activity;
#[cfg(test)]
mod allocation_tests;
mod auth;
mod client_io;
mod connection;
mod cors;
mod credentials;
mod detached;
mod drains;
mod ends;
mod groups;
mod http2;
mod local;
mod passed;
mod probes;
mod request;
mod routes;
mod shard;
mod sidecar;
mod state;
mod thread;
mod tls;
mod worker_api;
mod worker_edits;
mod worker_views;

pub(crate) use self::{credentials::Credentials, state::Server, thread::ShardHandle};
