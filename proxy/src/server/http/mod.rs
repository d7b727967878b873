//! Speaks HTTP/1 and HTTP/2 with clients, over TCP or TLS.

mod activity;
#[cfg(test)]
mod allocation_tests;
mod client_io;
pub(crate) mod connection;
mod detached;
mod http2;
mod long_upload;
pub(crate) mod tls;
