//! Connections to workers.
//!
//! Each thread has its own [`Upstream`], so a connection is never shared or locked.

mod addresses;
mod client;
mod connection;
mod dial;
mod early;
pub(crate) mod http1;
mod names;
mod outgoing;
mod pool;
mod read_buffer;
mod reply;
mod silence;
pub(crate) mod spare_sockets;
mod tls;
mod user_timeout;
mod verifier;
pub(crate) mod zmq;

pub(crate) use self::{
    client::{Reuse, Upstream, WorkerCredentials},
    dial::listens,
    early::EarlyConnection,
    read_buffer::MAX_PIECE,
    reply::{Connection, Reply},
    silence::MAX_SILENCE,
    tls::Tls,
};
