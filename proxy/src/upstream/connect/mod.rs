//! Opens connections to workers: names, addresses, socket options and TLS.

mod addresses;
pub(crate) mod dial;
mod early;
mod names;
pub(crate) mod spare_sockets;
mod tls;
mod user_timeout;
mod verifier;

pub(crate) use self::{
    dial::{CONNECT_TIMEOUT, listens},
    early::EarlyConnection,
    tls::Tls,
    user_timeout::UserTimeout,
};
