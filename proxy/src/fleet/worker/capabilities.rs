//! What a worker can do. Each engine's folder has the values.

use crate::body::Api;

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
    pub generate_takes_rank: bool,
    pub responses_takes_rank: bool,
    /// Decode never computes a prompt, and prefill waits for decode before it does. So every request gets a
    /// transfer, and each of its choices a transfer of its own.
    pub needs_transfer: bool,
    /// It refuses a request for a model that it does not serve.
    pub checks_model: bool,
    /// The one API that only its engine has.
    pub own_api: Api,
}

impl Capabilities {
    pub fn serves(self, api: Api) -> bool {
        !api.is_engines_own() || api == self.own_api
    }

    /// Whether a request in this API runs on the rank that its leg names.
    pub fn takes_rank(self, api: Api) -> bool {
        match api {
            Api::Completions | Api::Chat | Api::Messages | Api::NativeGenerate => true,
            Api::Responses => self.responses_takes_rank,
            Api::Generate => self.generate_takes_rank,
        }
    }
}
