//! Which prefill slots and decode workers can transfer KV between them.

use super::{Abilities, Member, Mode, NEEDS_BASELINE};

/// All that decides whom a prefill slot can pair with. Slots that share it share their partners.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) struct PrefillClass {
    mode: Mode,
    tp_size: u16,
    is_first_rank: bool,
    has_dp_and_tp: bool,
    abilities: Abilities,
}

fn has_dp_and_tp(member: &Member) -> bool {
    let spec = &member.worker.spec;
    spec.dp_size > 1 && spec.moriio.tp_size > 1
}

/// Why a worker can serve nothing at all.
pub(super) fn defect(member: &Member) -> Option<String> {
    (has_dp_and_tp(member) && !member.abilities.spaces_ports_by_tp)
        .then(|| format!("its GPUs share ports: DP with TP needs {NEEDS_BASELINE}"))
}

impl PrefillClass {
    pub fn of(prefill: &Member, rank: u16) -> Self {
        let moriio = &prefill.worker.spec.moriio;
        Self {
            mode: moriio.mode,
            tp_size: moriio.tp_size,
            is_first_rank: rank == 0,
            has_dp_and_tp: has_dp_and_tp(prefill),
            abilities: prefill.abilities,
        }
    }

    /// Why a transfer to this worker would hang or give wrong text.
    pub fn obstacle(&self, decode: &Member) -> Option<String> {
        let (mode, tp) = (self.mode, self.tp_size);
        let theirs = &decode.worker.spec.moriio;
        if mode != theirs.mode {
            Some(format!(
                "prefill runs {mode} but decode runs {}",
                theirs.mode
            ))
        } else if !tp
            .max(theirs.tp_size)
            .is_multiple_of(tp.min(theirs.tp_size))
        {
            Some(format!(
                "neither of the TP sizes {tp} and {} divides the other",
                theirs.tp_size
            ))
        } else if mode == Mode::Read && !self.is_first_rank && !decode.abilities.reads_any_rank {
            Some(format!(
                "READ from a DP rank other than 0 needs decode on {NEEDS_BASELINE}"
            ))
        } else if (self.has_dp_and_tp && !decode.abilities.spaces_ports_by_tp)
            || (has_dp_and_tp(decode) && !self.abilities.spaces_ports_by_tp)
        {
            Some(format!(
                "the peer of a worker with DP and TP needs {NEEDS_BASELINE}"
            ))
        } else {
            None
        }
    }
}
