//! Lets the proxy stand in for llm-d's sidecar, where a gateway has already chosen the workers.
//!
//! This module turns a request's headers into a [`GatewayChoice`](plan::GatewayChoice).
//! From there on, the request takes the same path as any other.

mod choice;
pub(crate) mod flags;
mod headers;
mod mode;
mod named;
mod nodes;
mod plan;
mod pool;
mod routes;
mod specs;

pub(crate) use self::{choice::Sidecar, pool::PoolPods, routes::SidecarRoutes};
