//! The ids that the proxy makes for attempts and responses. vLLM parses peer addresses out of
//! request ids, so none of them may hold text that a client chose.

use std::fmt;

use serde::{Serialize, Serializer};

use crate::{fleet::Worker, util::hash};

/// The bits in which the ids of one request's attempts differ.
const OWN_BITS: u128 = (1 << 48) - 1;

/// Names one attempt, in 32 lower-case hex digits. All attempts of a request share the first 20, and
/// the first attempt's id is also the request's.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct AttemptId(u128);

impl AttemptId {
    pub const ADDRESSES_START: &str = "___prefill_addr_";

    /// The id must be unpredictable, since whoever knows a transfer's id can release its blocks.
    pub fn random() -> Self {
        Self(rand::random()).of_request()
    }

    /// An id for another attempt of the same request.
    pub fn another(self) -> Self {
        Self(self.0 & !OWN_BITS | rand::random::<u128>() & OWN_BITS)
    }

    /// The id of the request that this attempt belongs to. It follows from the shared digits.
    pub fn of_request(self) -> Self {
        let shared = self.0 & !OWN_BITS;
        Self(shared | u128::from(hash::join((shared >> 64) as u64, shared as u64)) & OWN_BITS)
    }

    /// `None` for a request's first attempt.
    pub fn unless_first(self) -> Option<Self> {
        (self != self.of_request()).then_some(self)
    }

    /// The form that MoRI-IO and P2pNccl parse their peer's address out of.
    pub(crate) fn with_addresses(self, prefill: &str, decode: &str) -> String {
        let digits = self.digits();
        let (start, id) = (Self::ADDRESSES_START, as_text(&digits));
        [start, prefill, "___decode_addr_", decode, "_", id].concat()
    }

    /// Splits a leg's id into the addresses, if it has any, and the digits.
    pub fn split(id: &str) -> (&str, &str) {
        id.split_at(id.len().saturating_sub(32))
    }

    pub(crate) fn transfer_id(self) -> TransferId {
        TransferId(self)
    }

    pub fn hash(self) -> u64 {
        hash::join((self.0 >> 64) as u64, self.0 as u64)
    }

    /// Every request writes its id several times, and the formatter is slow at 128 bits.
    pub fn digits(self) -> [u8; 32] {
        const PAIRS: [[u8; 2]; 256] = {
            let (digits, mut pairs, mut byte) = (b"0123456789abcdef", [[0; 2]; 256], 0);
            while byte < 256 {
                pairs[byte] = [digits[byte >> 4], digits[byte & 15]];
                byte += 1;
            }
            pairs
        };
        bytemuck::cast(self.0.to_be_bytes().map(|byte| PAIRS[usize::from(byte)]))
    }
}

fn as_text(digits: &[u8; 32]) -> &str {
    str::from_utf8(digits).expect("hex digits are ASCII")
}

impl fmt::Display for AttemptId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(as_text(&self.digits()))
    }
}

pub(crate) struct TransferId(AttemptId);

impl fmt::Display for TransferId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "tx-{}", self.0)
    }
}

impl Serialize for TransferId {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}

/// Marks a response's id with the worker that stores it. Clients keep these ids, and any daemon
/// must be able to read them, so neither the hash nor the form may change.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct WorkerMark(u64);

impl WorkerMark {
    pub fn of(worker: &Worker) -> Self {
        Self::named(&worker.name)
    }

    /// FNV-1a.
    fn named(name: &str) -> Self {
        Self(name.bytes().fold(0xcbf2_9ce4_8422_2325, |hash, byte| {
            (hash ^ u64::from(byte)).wrapping_mul(0x100_0000_01b3)
        }))
    }

    /// The body's `request_id` on the Responses API, which ignores the header. vLLM adds `_0` to
    /// it, and MoRI-IO finds its peer's address only if a dash follows the 32 digits.
    pub fn response_id(self, request_id: &str, owner: Option<TenantMark>) -> String {
        match owner {
            Some(TenantMark(owner)) => format!("{request_id}-t{owner:016x}-w{:016x}-", self.0),
            None => format!("{request_id}-w{:016x}-", self.0),
        }
    }

    pub fn in_response_id(id: &str) -> Option<Self> {
        let (_, digits) = id.strip_suffix('-')?.rsplit_once("-w")?;
        u64::from_str_radix(digits, 16).ok().map(Self)
    }
}

/// Marks a response's id with the hash of its tenant's name. Workers store the response under the
/// whole id, so a client that changes the mark names nothing.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct TenantMark(pub u64);

impl TenantMark {
    /// `None` for an id that was made without tenants, which anyone may use.
    pub fn in_response_id(id: &str) -> Option<Self> {
        id.split('-').find_map(|word| {
            let digits = word.strip_prefix('t').filter(|digits| digits.len() == 16)?;
            u64::from_str_radix(digits, 16).ok().map(Self)
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_id_is_its_number_in_32_hex_digits() {
        for number in [0, 0xa, 0x0123_4567_89ab_cdef << 60, u128::MAX] {
            assert_eq!(AttemptId(number).to_string(), format!("{number:032x}"));
        }
    }

    #[test]
    fn a_response_id_names_its_tenant_only_if_it_had_one() {
        let (worker, tenant) = (WorkerMark::named("foobar"), TenantMark(0xab));
        let id = worker.response_id("id", Some(tenant));
        assert_eq!(id, "id-t00000000000000ab-w85944171f73967e8-");
        assert_eq!(WorkerMark::in_response_id(&id), Some(worker));
        assert_eq!(TenantMark::in_response_id(&id), Some(tenant));
        assert_eq!(TenantMark::in_response_id("id-w85944171f73967e8-"), None);
    }

    #[test]
    fn a_response_id_that_a_client_has_kept_still_names_its_worker() {
        let worker = WorkerMark::named("foobar");
        assert_eq!(worker.response_id("id", None), "id-w85944171f73967e8-");
        let kept = "a-w1_b-w85944171f73967e8-";
        assert_eq!(WorkerMark::in_response_id(kept), Some(worker));
        assert_eq!(WorkerMark::in_response_id("resp_85944171f73967e8"), None);
    }
}
