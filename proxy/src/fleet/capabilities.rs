//! Lists what each vLLM release can do. This is the only place that compares versions.

use super::MoriioSpec;
use crate::config::VllmVersion;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Capabilities {
    /// A decode worker that gets no params computes the prompt itself, and does not wait for KV.
    pub serves_without_params: bool,
    /// The notify ports take `release` and `write_failed`. An unknown message would end the
    /// listener.
    pub takes_notify_messages: bool,
    /// In READ mode, decode reads from the prefill rank that it is given, and not always from rank
    /// 0.
    pub reads_any_rank: bool,
    /// The DP ranks' ports are spaced by the TP size. Older releases give several GPUs the same
    /// port.
    pub spaces_ports_by_tp: bool,
    /// The worker connects to a peer's ranks on the nodes in `remote_hosts`.
    pub reaches_several_nodes: bool,
    /// The worker needs `remote_port` in its params, and every port as a number.
    pub needs_numeric_ports: bool,
}

const V0_19: Capabilities = Capabilities {
    serves_without_params: false,
    takes_notify_messages: false,
    reads_any_rank: false,
    spaces_ports_by_tp: false,
    reaches_several_nodes: false,
    needs_numeric_ports: true,
};
const V0_20: Capabilities = Capabilities {
    needs_numeric_ports: false,
    ..V0_19
};
const V0_35: Capabilities = Capabilities {
    serves_without_params: true,
    takes_notify_messages: true,
    reads_any_rank: true,
    spaces_ports_by_tp: true,
    reaches_several_nodes: true,
    needs_numeric_ports: false,
};

/// The newest release comes first. A release between two rows gets the older row.
const RELEASES: [(VllmVersion, Capabilities); 2] = [
    (VllmVersion::release(0, 35), V0_35),
    (VllmVersion::release(0, 20), V0_20),
];

/// Ends every message about something that a worker is too old for.
pub(crate) const NEEDS_BASELINE: &str =
    "vLLM 0.35 or later (for a development build, set --assume-vllm-version)";

impl Capabilities {
    /// An unknown version is treated as the oldest release that registers in the same format.
    pub fn of(version: Option<VllmVersion>, moriio: Option<&MoriioSpec>) -> Self {
        let row = RELEASES.iter().find(|(since, _)| version >= Some(*since));
        match moriio {
            // The table is about MoRI-IO. With any other connector, a worker needs no params.
            None => Self {
                serves_without_params: true,
                ..V0_20
            },
            Some(moriio) if moriio.old_form => V0_19,
            Some(_) => row.map_or(V0_20, |&(_, capabilities)| capabilities),
        }
    }
}
