//! Addresses, networks and ZMQ's wire.

pub(crate) mod endpoint;
pub(crate) mod networks;
pub(crate) mod zmtp;

pub(crate) use self::{
    endpoint::{Endpoint, Host, check_worker_ip, parse_path_prefix, parse_port},
    zmtp::ZmtpConnection,
};
