//! Connections to workers.
//!
//! Each thread has its own [`Upstream`], so a connection is never shared or locked.

mod client;
pub(crate) mod connect;
mod connection;
pub(crate) mod http1;
mod outgoing;
mod pool;
mod read_buffer;
mod redirected;
mod reply;
mod silence;
pub(crate) mod zmq;

pub(crate) use self::{
    client::{Reuse, Upstream, WorkerCredentials},
    connect::{EarlyConnection, Tls, listens},
    read_buffer::MAX_PIECE,
    reply::{Connection, Reply},
    silence::MAX_SILENCE,
};
