//! Decides which prefill slots and decode workers can transfer KV between them.

use super::stale_pairs;
use crate::{
    engine::capabilities::NEEDS_BASELINE,
    fleet::{Capabilities, Difference, MoriioMode, WorkerView},
};

/// Why a transfer could hang, give wrong text or end an engine. Clients see these texts.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub(crate) enum Obstacle {
    #[error("prefill and decode serve different models")]
    Models,
    #[error("prefill and decode are in different groups")]
    Groups,
    #[error(
        "the roots of prefill's and decode's models differ, and no fingerprint shows equal weights: name one group for both"
    )]
    Roots,
    #[error("{}", stale_pairs::PROBLEM)]
    Stale,
    #[error(transparent)]
    Format(Difference),
    #[error("READ cannot fetch from a prefill instance on several nodes: use WRITE")]
    ReadAcrossNodes,
    #[error("{0} needs {NEEDS_BASELINE}")]
    Release(&'static str),
}

impl Obstacle {
    pub fn is_only_a_doubt(&self) -> bool {
        matches!(self, Self::Format(difference) if difference.is_only_a_doubt())
    }

    /// Of a worker's obstacles, the highest is reported. A restart is what an operator can least guess.
    pub(super) fn interest(&self) -> u8 {
        match self {
            Self::Models | Self::Format(Difference::Engine) => 0,
            Self::Groups => 1,
            Self::Stale => 3,
            _ => 2,
        }
    }
}

/// How a MoRI-IO rank is addressed. Prefill slots that differ in this may have different partners.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) struct Addressing {
    reads: bool,
    is_first_rank: bool,
    has_dp_and_tp: bool,
    spans_nodes: bool,
    capabilities: Capabilities,
}

impl Addressing {
    pub fn of(view: &WorkerView, rank: u16) -> Option<Self> {
        let moriio = view.worker.spec.moriio.as_ref()?;
        Some(Self {
            reads: moriio.mode == MoriioMode::Read,
            is_first_rank: moriio.first_rank + rank == 0,
            has_dp_and_tp: moriio.has_dp_and_tp(),
            spans_nodes: moriio.span.is_some(),
            capabilities: view.capabilities,
        })
    }

    /// Why a worker of this kind cannot address the peer's ranks.
    fn cannot_reach(self, peer: Self) -> Option<Obstacle> {
        if peer.has_dp_and_tp && !self.capabilities.spaces_ports_by_tp {
            Some(Obstacle::Release("the peer of a worker with DP and TP"))
        } else {
            (peer.spans_nodes && !self.capabilities.reaches_several_nodes).then_some(
                Obstacle::Release("the peer of an instance on several nodes"),
            )
        }
    }
}

/// `rank` is prefill's.
pub(super) fn obstacle(prefill: &WorkerView, rank: u16, decode: &WorkerView) -> Option<Obstacle> {
    let (group, format) = (prefill.group.key, &prefill.format);
    if !prefill.info.models.shares_weights_with(&decode.info.models) {
        return Some(Obstacle::Models);
    }
    // No group's name would mend this, so it comes first.
    if prefill.worker.spec.engine != decode.worker.spec.engine {
        return Some(Obstacle::Format(Difference::Engine));
    }
    if !group.pairs_with(decode.group.key) {
        return Some(Obstacle::Groups);
    }
    if group.has_other_root(decode.group.key) && format.has_weights_of(&decode.format).is_none() {
        return Some(Obstacle::Roots);
    }
    if stale_pairs::are_apart(prefill, decode) {
        return Some(Obstacle::Stale);
    }
    if let Some(difference) = format.difference_from(&decode.format) {
        return Some(Obstacle::Format(difference));
    }
    let (prefill, decode) = (Addressing::of(prefill, rank)?, Addressing::of(decode, 0)?);
    if prefill.reads && prefill.spans_nodes {
        Some(Obstacle::ReadAcrossNodes)
    } else if prefill.reads && !prefill.is_first_rank && !decode.capabilities.reads_any_rank {
        Some(Obstacle::Release(
            "decode's READ from a DP rank other than 0",
        ))
    } else {
        decode
            .cannot_reach(prefill)
            .or(prefill.cannot_reach(decode))
    }
}
