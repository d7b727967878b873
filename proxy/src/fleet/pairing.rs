//! Decides which prefill slots and decode workers can transfer KV between them. Only MoRI-IO workers
//! report their transfer settings, so with other connectors only the model and the group are compared.

use super::{Capabilities, Member, Mode, NEEDS_BASELINE, Slot, stale_pairs};

/// The settings that decide which workers a slot can pair with.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) struct TransferSettings {
    mode: Mode,
    tp_size: u16,
    is_first_rank: bool,
    has_dp_and_tp: bool,
    spans_nodes: bool,
    capabilities: Capabilities,
}

impl TransferSettings {
    pub fn of(member: &Member, rank: u16) -> Option<Self> {
        let moriio = member.worker.spec.moriio.as_ref()?;
        Some(Self {
            mode: moriio.mode,
            tp_size: moriio.tp_size,
            is_first_rank: moriio.first_rank + rank == 0,
            has_dp_and_tp: moriio.has_dp_and_tp(),
            spans_nodes: moriio.span.is_some(),
            capabilities: member.capabilities,
        })
    }

    /// Why a worker of this kind cannot address the peer's ranks.
    fn cannot_reach(self, peer: Self) -> Option<String> {
        if peer.has_dp_and_tp && !self.capabilities.spaces_ports_by_tp {
            Some(format!(
                "the peer of a worker with DP and TP needs {NEEDS_BASELINE}"
            ))
        } else {
            (peer.spans_nodes && !self.capabilities.reaches_several_nodes)
                .then(|| format!("the peer of an instance on several nodes needs {NEEDS_BASELINE}"))
        }
    }
}

/// Why a transfer to this worker would hang or give wrong text.
pub(super) fn problem(prefill: &Slot, decode: &Member) -> Option<String> {
    if !prefill
        .member
        .info
        .models
        .shares_weights_with(&decode.info.models)
    {
        return Some("prefill and decode serve different models".to_owned());
    }
    if !prefill.member.group.key.pairs_with(decode.group.key) {
        return Some("prefill and decode are in different groups".to_owned());
    }
    if stale_pairs::are_apart(&prefill.member, decode) {
        return Some(stale_pairs::PROBLEM.to_owned());
    }
    let (prefill, decode) = (
        TransferSettings::of(&prefill.member, prefill.rank)?,
        TransferSettings::of(decode, 0)?,
    );
    let (prefill_tp, decode_tp) = (prefill.tp_size, decode.tp_size);
    if prefill.mode != decode.mode {
        Some(format!(
            "prefill runs {} but decode runs {}",
            prefill.mode, decode.mode
        ))
    } else if !prefill_tp
        .max(decode_tp)
        .is_multiple_of(prefill_tp.min(decode_tp))
    {
        Some(format!(
            "neither of the TP sizes {prefill_tp} and {decode_tp} divides the other"
        ))
    } else if prefill.mode == Mode::Read && prefill.spans_nodes {
        Some("READ cannot fetch from a prefill instance on several nodes: use WRITE".to_owned())
    } else if prefill.mode == Mode::Read
        && !prefill.is_first_rank
        && !decode.capabilities.reads_any_rank
    {
        Some(format!(
            "READ from a DP rank other than 0 needs decode on {NEEDS_BASELINE}"
        ))
    } else {
        decode
            .cannot_reach(prefill)
            .or_else(|| prefill.cannot_reach(decode))
    }
}
