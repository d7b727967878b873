//! Says who is at the two ends of a client's connection.

use std::net::IpAddr;

#[derive(Clone, Copy)]
pub(crate) struct Ends {
    pub peer: IpAddr,
    /// The proxy's own port.
    pub port: u16,
}
