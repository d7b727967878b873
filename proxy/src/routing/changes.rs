//! Describes the changes to the router's memory that other daemons should make too, and queues them
//! for the thread that sends them. A slot is named by its `Load::hash`.

use std::sync::OnceLock;

use tokio::sync::mpsc;

use super::estimates::PrefillSample;
use crate::observe::series;

/// A change takes at most 2 KiB, so the queue holds at most 8 MiB.
const MAX_QUEUED: usize = 4096;
/// How many parts of one prompt peers are told of.
pub(super) const MAX_REPEATED: usize = 8;

#[derive(Clone, Debug, PartialEq)]
pub(crate) enum RoutingChange {
    /// A slot was given a prompt, of which it lacked `new_tokens`. The longest of the prefixes has `tokens`.
    Placed {
        id: u64,
        slot: u64,
        new_tokens: u32,
        prefixes: Vec<u64>,
        tokens: u32,
    },
    /// The slot never computed the prompt of the placement with this id.
    Retracted {
        id: u64,
    },
    /// A slot has emptied its prefix cache.
    Cleared {
        slot: u64,
    },
    SessionUsed(SessionUse),
    SessionFinished {
        session: u64,
    },
    /// A prompt has arrived. `repeated` are the parts that were sent before, each with its gap in milliseconds.
    Arrived {
        family: u64,
        tokens: u32,
        repeated: Vec<(u32, u32)>,
    },
    Prefilled {
        slot: u64,
        sample: PrefillSample,
    },
}

/// Says which slot serves a session, for one model and for that slot's role. `slot` may instead be
/// the hash of a group.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct SessionUse {
    pub session: u64,
    pub model: u64,
    pub slot: u64,
    /// How often the session has had to leave a slot.
    pub moves: u32,
    /// How long ago the session was last used.
    pub idle_ms: u32,
}

#[derive(Default)]
pub(super) struct ChangeQueue(OnceLock<mpsc::Sender<RoutingChange>>);

impl ChangeQueue {
    /// Only the first receiver gets anything.
    pub fn subscribe(&self) -> mpsc::Receiver<RoutingChange> {
        let (sender, receiver) = mpsc::channel(MAX_QUEUED);
        let _ = self.0.set(sender);
        receiver
    }

    /// Never waits. Without a subscriber, `change` is not called.
    #[inline]
    pub fn push(&self, change: impl FnOnce() -> RoutingChange) {
        if let Some(sender) = self.0.get()
            && sender.try_send(change()).is_err()
        {
            metrics::counter!(series::HINTS_DROPPED).increment(1);
        }
    }
}
