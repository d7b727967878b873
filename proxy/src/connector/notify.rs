//! Builds the MoRI-IO messages that free a transfer's blocks, and says which ports they go to.

use std::ops::Range;

use serde::Serialize;

use super::{Pair, ids::TransferId};
use crate::{fleet::Slot, net::Host};

/// A message that reaches a worker of the wrong role ends that worker's listener for good.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum NotifyMessage {
    /// To prefill: nobody will fetch these blocks.
    Release,
    /// To decode: nobody will write to these blocks.
    WriteFailed,
}

impl NotifyMessage {
    pub fn name(self) -> &'static str {
        match self {
            Self::Release => "release",
            Self::WriteFailed => "write_failed",
        }
    }

    pub fn recipient(self, pair: &Pair) -> &Slot {
        match self {
            Self::Release => &pair.prefill,
            Self::WriteFailed => &pair.decode,
        }
    }

    /// The notify port of every TP rank of the recipient's DP rank.
    pub fn destination(self, pair: &Pair) -> Option<(&Host, Range<u32>)> {
        let slot = self.recipient(pair);
        let spec = &slot.worker().spec;
        let moriio = spec.moriio.as_ref();
        let node = moriio.and_then(|moriio| moriio.locate(slot.rank));
        if let (Self::Release, Some(ports)) = (self, &pair.release_ports) {
            let host = node.map_or(&spec.endpoint.host, |(host, _)| host);
            return Some((host, ports.clone()));
        }
        let (host, rank_on_node) = node?;
        Some((host, moriio?.notify_ports(rank_on_node)))
    }

    pub fn encode(self, pair: &Pair) -> Vec<u8> {
        #[derive(Serialize)]
        struct Message {
            r#type: &'static str,
            transfer_id: TransferId,
            #[serde(skip_serializing_if = "Option::is_none")]
            consumer_tp_size: Option<u8>,
        }
        let message = Message {
            r#type: self.name(),
            transfer_id: pair.id.transfer_id(),
            consumer_tp_size: (self == Self::Release).then_some(1),
        };
        rmp_serde::to_vec_named(&message).expect("a vector takes any message")
    }
}
