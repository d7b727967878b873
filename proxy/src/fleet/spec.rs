//! What a worker says of itself.

use std::fmt;

use super::{Endpoint, Host};
use crate::role::Role;

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct WorkerSpec {
    pub role: Role,
    pub endpoint: Endpoint,
    pub dp_size: u16,
    pub moriio: MoriioSpec,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct MoriioSpec {
    pub mode: Mode,
    pub host: Host,
    /// Each GPU listens at an offset from these two bases.
    pub handshake_port: u16,
    pub notify_port: u16,
    pub tp_size: u16,
    /// It registered in the form of vLLM 0.19.
    pub old_form: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, serde::Serialize, serde::Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Mode {
    Read,
    Write,
}

impl fmt::Display for Mode {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Read => "READ",
            Self::Write => "WRITE",
        })
    }
}

impl MoriioSpec {
    pub fn zmq_address(&self) -> String {
        let (host, handshake, notify) = (&self.host, self.handshake_port, self.notify_port);
        format!("host:{host},handshake:{handshake},notify:{notify}")
    }
}

#[cfg(test)]
impl WorkerSpec {
    /// A READ worker with default ports and one GPU.
    pub fn for_test(role: Role, address: &str) -> Self {
        let endpoint = Endpoint::parse(address, false).unwrap();
        let moriio = MoriioSpec {
            mode: Mode::Read,
            host: endpoint.host.clone(),
            handshake_port: 6301,
            notify_port: 61005,
            tp_size: 1,
            old_form: false,
        };
        Self {
            role,
            endpoint,
            dp_size: 1,
            moriio,
        }
    }
}
