//! All that differs between the engines that workers run. `interface.rs` lists it, and each engine has a folder.

pub(crate) mod capabilities;
mod interface;
mod sglang;
pub(crate) mod vllm;

pub(crate) use self::interface::{Engine, Identity, Leg, Prober, Reading, SleepState};
use crate::{config::EngineName, fleet::Worker};

pub(crate) fn named(name: EngineName) -> &'static dyn Engine {
    match name {
        EngineName::Vllm => &vllm::Vllm,
        EngineName::Sglang => &sglang::Sglang,
    }
}

pub(crate) fn of(worker: &Worker) -> &'static dyn Engine {
    named(worker.spec.engine)
}
