//! Lists what an SGLang worker can do.

use crate::{body::Api, fleet::Capabilities, role::Role};

pub(in crate::engine) fn of_role(role: Role) -> Capabilities {
    let is_whole = role == Role::Regular;
    Capabilities {
        serves_without_params: is_whole,
        always_serves_without_params: is_whole,
        needs_transfer: !is_whole,
        checks_model: false,
        own_api: Api::NativeGenerate,
        truncates_legs_alike: true,
        generate_takes_params: true,
        generate_takes_rank: true,
        responses_takes_rank: true,
        // A streamed chat refuses to return ids.
        takes_prompt_ids: false,
        // The rest are for vLLM's MoRI-IO connector. SGLang's own mori back end needs nothing of us.
        takes_plain_ids: false,
        takes_notify_messages: false,
        reads_any_rank: false,
        spaces_ports_by_tp: false,
        reaches_several_nodes: false,
        needs_numeric_ports: false,
        hold_expires: false,
    }
}
