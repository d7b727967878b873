//! Takes the workers' addresses out of an answer.
//!
//! MoRI-IO and P2pNccl find their peer in the request's id, which vLLM repeats in every chunk. Those
//! ports have no key, and one stray message there ends a worker's listener.

use std::{cell::RefCell, sync::LazyLock};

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
pub(crate) struct HiddenAddresses(Box<str>);

impl HiddenAddresses {
    pub fn in_id(id: &str) -> Option<Self> {
        let (addresses, _) = AttemptId::split(id);
        (!addresses.is_empty()).then(|| Self(addresses.into()))
    }

    pub fn remove_from(&self, text: Bytes) -> Bytes {
        let hidden = self.0.as_bytes();
        let mut places = (START.find_iter(&text))
            .filter(|&at| text[at..].starts_with(hidden))
            .peekable();
        if places.peek().is_none() {
            drop(places);
            return text;
        }
        let copy = |out: &mut BytesMut| {
            out.reserve(text.len());
            let mut from = 0;
            for at in places {
                out.extend_from_slice(&text[from..at.max(from)]);
                from = at + hidden.len();
            }
            out.extend_from_slice(&text[from..]);
            out.split().freeze()
        };
        match text.len() {
            ..=SMALL => BUFFER.with_borrow_mut(copy),
            _ => copy(&mut BytesMut::new()),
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
