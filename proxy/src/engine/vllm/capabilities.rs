//! Lists what each vLLM release can do. This is the only place that compares versions.

use crate::{
    body::Api,
    config::VllmVersion,
    fleet::{Capabilities, MoriioSpec},
};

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
    needs_transfer: false,
    checks_model: true,
    own_api: Api::Generate,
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

/// An unknown version gets the row that assumes the least. So does one before 0.20 that does not
/// register in 0.19's form, since development builds call themselves 0.1.
pub(in crate::engine) fn of_release(
    version: Option<VllmVersion>,
    moriio: Option<&MoriioSpec>,
) -> Capabilities {
    let row = RELEASES.iter().find(|(since, _)| version >= Some(*since));
    let release = row.map_or(V0_21, |&(_, capabilities)| capabilities);
    match moriio {
        // With any other connector, a worker needs no params.
        None => Capabilities {
            serves_without_params: true,
            ..release
        },
        Some(moriio) if moriio.old_form => V0_19,
        Some(_) => release,
    }
}
