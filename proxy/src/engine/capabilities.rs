//! The part of an engine that the fleet needs, which lies below the rest.

pub(crate) use super::vllm::capabilities::NEEDS_BASELINE;
use super::{sglang::capabilities::of_role, vllm::capabilities::of_release};
use crate::{
    config::{ConnectorName, EngineName, Workers},
    fleet::{Capabilities, WorkerInfo, WorkerSpec},
};

pub(crate) fn of(spec: &WorkerSpec, info: &WorkerInfo, flags: &Workers) -> Capabilities {
    match spec.engine {
        EngineName::Vllm => of_release(
            flags.assume_vllm_version.or(info.version),
            spec.moriio.as_ref(),
        ),
        EngineName::Sglang => of_role(spec.role),
    }
}

pub(crate) fn connector(engine: EngineName, flags: &Workers) -> ConnectorName {
    match (engine, flags.kv_connector) {
        (EngineName::Sglang, _) => ConnectorName::Sglang,
        (EngineName::Vllm, ConnectorName::Sglang) => ConnectorName::Nixl,
        (EngineName::Vllm, named) => named,
    }
}
