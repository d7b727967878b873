//! Lists what each vLLM release can do. This is the only place that compares versions.

use crate::{body::Api, config::VllmVersion, fleet::MoriioSpec};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Capabilities {
    /// A decode worker that gets no params computes the prompt itself, and does not wait for KV.
    pub serves_without_params: bool,
    /// The same holds whichever connector the worker turns out to have.
    pub always_serves_without_params: bool,
    /// MoRI-IO finds its peer by the params if the request's id names none.
    pub takes_plain_ids: bool,
    /// MoRI-IO's notify ports take `release` and `write_failed`. An unknown message would end the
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
    /// Prefill reuses blocks that no decode worker has read by the end of its hold.
    pub hold_expires: bool,
    /// A prompt that is cut to fit gets the same length whatever `max_tokens` is.
    pub truncates_legs_alike: bool,
    /// Token generate gives its top-level params to the engine.
    pub generate_takes_params: bool,
    /// Chat takes a prompt's ids in its params, and skips its template.
    pub takes_prompt_ids: bool,
    generate_takes_rank: bool,
    responses_takes_rank: bool,
}

const V0_19: Capabilities = Capabilities {
    serves_without_params: false,
    always_serves_without_params: false,
    takes_plain_ids: false,
    takes_notify_messages: false,
    reads_any_rank: false,
    spaces_ports_by_tp: false,
    reaches_several_nodes: false,
    needs_numeric_ports: true,
    hold_expires: false,
    truncates_legs_alike: false,
    generate_takes_params: false,
    takes_prompt_ids: false,
    generate_takes_rank: false,
    responses_takes_rank: false,
};
const V0_20: Capabilities = Capabilities {
    needs_numeric_ports: false,
    ..V0_19
};
/// The hold got its limit somewhere between 0.20 and 0.26, so it is safer to assume the limit.
const V0_21: Capabilities = Capabilities {
    hold_expires: true,
    ..V0_20
};
const V0_26: Capabilities = Capabilities {
    takes_plain_ids: true,
    generate_takes_rank: true,
    ..V0_21
};
const V0_35: Capabilities = Capabilities {
    serves_without_params: true,
    always_serves_without_params: true,
    takes_notify_messages: true,
    reads_any_rank: true,
    spaces_ports_by_tp: true,
    reaches_several_nodes: true,
    truncates_legs_alike: true,
    generate_takes_params: true,
    takes_prompt_ids: true,
    responses_takes_rank: true,
    ..V0_26
};

/// The newest release comes first. A release between two rows gets the older row.
const RELEASES: [(VllmVersion, Capabilities); 4] = [
    (VllmVersion::release(0, 35), V0_35),
    (VllmVersion::release(0, 26), V0_26),
    (VllmVersion::release(0, 21), V0_21),
    (VllmVersion::release(0, 20), V0_20),
];

/// Ends every message about something that a worker is too old for.
pub(crate) const NEEDS_BASELINE: &str =
    "vLLM 0.35 or later (for a development build, set --assume-vllm-version)";

impl Capabilities {
    /// An unknown version gets the row that assumes the least. So does one before 0.20 that does not
    /// register in 0.19's form, since development builds call themselves 0.1.
    pub fn of(version: Option<VllmVersion>, moriio: Option<&MoriioSpec>) -> Self {
        let row = RELEASES.iter().find(|(since, _)| version >= Some(*since));
        let release = row.map_or(V0_21, |&(_, capabilities)| capabilities);
        match moriio {
            // With any other connector, a worker needs no params.
            None => Self {
                serves_without_params: true,
                ..release
            },
            Some(moriio) if moriio.old_form => V0_19,
            Some(_) => release,
        }
    }

    /// Whether a request in this API runs on the rank that its header names.
    pub fn takes_rank(self, api: Api) -> bool {
        match api {
            Api::Completions | Api::Chat | Api::Messages => true,
            Api::Responses => self.responses_takes_rank,
            Api::Generate => self.generate_takes_rank,
        }
    }
}
