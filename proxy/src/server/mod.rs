//! Serves clients. Each shard accepts connections and finds each request's route. The proxy answers
//! some routes itself, and forwards the others.

mod admin;
mod auth;
mod cors;
mod credentials;
pub(crate) mod dispatch;
mod http;
mod local;
mod passed;
mod probes;
pub(crate) mod routes;
mod shard;
mod state;
mod thread;

pub(crate) use self::{
    credentials::Credentials,
    dispatch::{Ends, Handling, RouterRoutes, Routes},
    shard::Shard,
    state::Server,
    thread::ShardHandle,
};
