//! Takes the workers' addresses out of an answer.
//!
//! MoRI-IO and P2pNccl find their peer in the request's id, which vLLM repeats in every chunk. Those
//! ports have no key, and one stray message there ends a worker's listener.

use std::{
    cell::{Cell, RefCell},
    sync::LazyLock,
};

use bytes::{Bytes, BytesMut};
use memchr::memmem::Finder;

use crate::connector::AttemptId;

/// Events up to this size are copied into a buffer that the shard uses again.
const SMALL: usize = 8 << 10;

static START: LazyLock<Finder<'_>> = LazyLock::new(|| Finder::new(AttemptId::ADDRESSES_START));

thread_local! {
    static BUFFER: RefCell<BytesMut> = RefCell::default();
}

/// The part of a leg's id that names the workers.
pub(crate) struct HiddenAddresses {
    text: Box<str>,
    /// Where the last event first had it.
    first_place: Cell<usize>,
}

impl HiddenAddresses {
    pub fn in_id(id: &str) -> Option<Self> {
        let (addresses, _) = AttemptId::split(id);
        (!addresses.is_empty()).then(|| Self {
            text: addresses.into(),
            first_place: Cell::new(0),
        })
    }

    pub fn remove_from(&self, text: Bytes) -> Bytes {
        let hidden = self.text.as_bytes();

        // Chunks begin alike, which saves one of a token's two searches.
        let usual = self.first_place.get();
        let is_usual = usual < hidden.len()
            && text
                .get(usual..)
                .is_some_and(|rest| rest.starts_with(hidden));
        let Some(first) = is_usual.then_some(usual).or_else(|| self.find(&text, 0)) else {
            return text;
        };
        self.first_place.set(first);
        let copy = |out: &mut BytesMut| {
            out.reserve(text.len());
            let (mut from, mut place) = (0, Some(first));
            while let Some(at) = place {
                out.extend_from_slice(&text[from..at]);
                from = at + hidden.len();
                place = self.find(&text, from);
            }
            out.extend_from_slice(&text[from..]);
            out.split().freeze()
        };
        match text.len() {
            ..=SMALL => BUFFER.with_borrow_mut(copy),
            _ => copy(&mut BytesMut::new()),
        }
    }

    #[inline]
    fn find(&self, text: &[u8], mut from: usize) -> Option<usize> {
        loop {
            let at = from + START.find(&text[from..])?;
            if text[at..].starts_with(self.text.as_bytes()) {
                return Some(at);
            }
            from = at + 1;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_this_legs_addresses_go_and_an_event_then_allocates_nothing() {
        let (addresses, digits) = ("___prefill_addr_p:1___decode_addr_d:2_", "a".repeat(32));
        let hidden = HiddenAddresses::in_id(&format!("{addresses}{digits}")).unwrap();
        let event = |addresses| format!("cmpl-{addresses}{digits} ___prefill_addr_q:1\n").repeat(2);
        let (given, expected) = (Bytes::from(event(addresses)), event(""));
        let check = || assert_eq!(hidden.remove_from(given.clone()), expected);
        check();
        assert_eq!(allocation_counter::measure(check).count_total, 0);
        assert!(HiddenAddresses::in_id(&digits).is_none());
    }
}
