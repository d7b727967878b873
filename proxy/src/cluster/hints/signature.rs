//! Signs hints with `--peer-key-file`. An address proves little, because many cluster networks give
//! a pod's traffic its node's address.
//!
//! The sender's greeting carries a signature, and the receiver's a random challenge. Each batch is
//! then signed together with that challenge and its own number, so none can be replayed.

use std::path::Path;

use anyhow::{Result, ensure};
use ring::hmac;

use crate::config::Key;

pub(super) const SIGNATURE_BYTES: usize = 32;
pub(super) type Challenge = [u8; 16];

pub(crate) struct PeerKey(hmac::Key);

/// The signatures of one connection's batches, in their order.
pub(super) struct Signatures<'a> {
    key: &'a PeerKey,
    challenge: Challenge,
    batches: u64,
}

impl PeerKey {
    pub fn read(file: &Path) -> Result<Self> {
        let keys = Key::read("--peer-key-file", &[], Some(file))?;
        ensure!(keys.len() == 1, "--peer-key-file: the key is not one line");
        Ok(Self(hmac::Key::new(hmac::HMAC_SHA256, keys[0].secret())))
    }

    pub fn sign_greeting(&self, process: u64) -> hmac::Tag {
        self.sign(&[b"greeting", &process.to_be_bytes()])
    }

    pub(super) fn signatures(&self, challenge: Challenge) -> Signatures<'_> {
        Signatures {
            key: self,
            challenge,
            batches: 0,
        }
    }

    fn sign(&self, pieces: &[&[u8]]) -> hmac::Tag {
        let mut context = hmac::Context::with_key(&self.0);
        pieces.iter().for_each(|piece| context.update(piece));
        context.sign()
    }
}

impl Signatures<'_> {
    pub fn of_next(&mut self, batch: &[u8]) -> hmac::Tag {
        self.batches += 1;
        let number = self.batches.to_be_bytes();
        self.key.sign(&[b"batch", &self.challenge, &number, batch])
    }
}

/// Compares in constant time.
pub(super) fn matches(expected: hmac::Tag, given: &[u8]) -> bool {
    subtle::ConstantTimeEq::ct_eq(expected.as_ref(), given).into()
}
