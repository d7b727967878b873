//! Reads the payload of one message from a worker's publisher.

use std::fmt;

use serde::{
    Deserialize, Deserializer,
    de::{self, DeserializeSeed, IgnoredAny, SeqAccess, Visitor},
};

use crate::{fleet::Tier, util::hash};

/// An event's `extra_keys` nest deepest, at 6.
const MAX_DEPTH: usize = 16;

/// One event. vLLM sends more members, which are skipped.
#[derive(Default, Deserialize)]
#[serde(default)]
pub(super) struct Event<'a> {
    #[serde(rename = "type")]
    pub kind: &'a str,
    pub block_hashes: Vec<BlockHash>,
    pub parent_block_hash: Option<BlockHash>,
    pub block_size: u32,
    pub medium: Option<&'a str>,
    pub group_idx: Option<u32>,
    pub kv_cache_spec_kind: Option<&'a str>,
    pub session_id: Option<&'a str>,
}

/// Returns `None` for anything but a batch of events in the form that vLLM has had since 0.26. The
/// parser's error is dropped, because it may quote the payload.
///
/// Each evicted block has an event of its own, so the events are not gathered in a list.
pub(super) fn for_each_event(payload: &[u8], apply: impl FnMut(&Event<'_>)) -> Option<()> {
    let mut parser = rmp_serde::Deserializer::from_read_ref(payload);
    parser.set_max_depth(MAX_DEPTH);
    parser.deserialize_seq(EventBatch(Events(apply))).ok()
}

/// A list of a time, the events, and in some releases the rank.
struct EventBatch<F>(Events<F>);

struct Events<F>(F);

impl<'de, F: FnMut(&Event<'_>)> Visitor<'de> for EventBatch<F> {
    type Value = ();

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a batch")
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut batch: A) -> Result<(), A::Error> {
        batch.next_element::<IgnoredAny>()?;
        let events = batch.next_element_seed(self.0)?;
        events.ok_or_else(|| de::Error::missing_field("events"))?;
        IgnoredAny.visit_seq(batch).map(drop)
    }
}

impl<'de, F: FnMut(&Event<'_>)> DeserializeSeed<'de> for Events<F> {
    type Value = ();

    fn deserialize<D: Deserializer<'de>>(self, deserializer: D) -> Result<(), D::Error> {
        deserializer.deserialize_seq(self)
    }
}

impl<'de, F: FnMut(&Event<'_>)> Visitor<'de> for Events<F> {
    type Value = ();

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a list of events")
    }

    fn visit_seq<A: SeqAccess<'de>>(mut self, mut events: A) -> Result<(), A::Error> {
        while let Some(event) = events.next_element()? {
            self.0(&event);
        }
        Ok(())
    }
}

impl Event<'_> {
    pub fn tier(&self) -> Tier {
        match self.medium {
            None | Some("GPU") => Tier::Gpu,
            Some("CPU") => Tier::Host,
            Some("STORAGE") => Tier::Disk,
            Some(_) => Tier::External,
        }
    }

    /// A hybrid model reports each group of layers apart. Only some keep every block of a prompt.
    pub fn keeps_every_block(&self) -> bool {
        matches!(
            self.kv_cache_spec_kind,
            None | Some("full_attention" | "mla_attention" | "sink_full_attention" | "unknown")
        )
    }
}

/// Forty bits of the engine's hash of a block and all before it. Two that collide at worst cost a cache hit.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct BlockHash([u8; 5]);

impl BlockHash {
    pub fn of(bytes: &[u8]) -> Self {
        let [kept @ .., _, _, _] = hash::of(bytes).to_le_bytes();
        Self(kept)
    }
}

impl<'de> Deserialize<'de> for BlockHash {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(NumberOrBytes)
    }
}

struct NumberOrBytes;

impl Visitor<'_> for NumberOrBytes {
    type Value = BlockHash;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a number or bytes")
    }

    fn visit_u64<E: de::Error>(self, number: u64) -> Result<BlockHash, E> {
        Ok(BlockHash::of(&number.to_le_bytes()))
    }

    fn visit_i64<E: de::Error>(self, number: i64) -> Result<BlockHash, E> {
        Ok(BlockHash::of(&number.to_le_bytes()))
    }

    fn visit_bytes<E: de::Error>(self, bytes: &[u8]) -> Result<BlockHash, E> {
        Ok(BlockHash::of(bytes))
    }
}
