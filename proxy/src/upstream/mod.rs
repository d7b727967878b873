//! Connections to workers.
//!
//! Each thread has its own [`Upstream`], so a connection is never shared or locked.

mod addresses;
mod client;
mod connection;
mod dial;
mod names;
mod pool;
mod reply;
mod silence;
pub(crate) mod spare_sockets;
mod tls;
mod user_timeout;
mod waker;
pub(crate) mod zmq;

pub(crate) use self::{
    client::{Reuse, Upstream, WorkerCredentials},
    reply::{Connection, Reply},
    silence::MAX_SILENCE,
    tls::Tls,
};
