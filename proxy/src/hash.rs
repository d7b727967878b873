//! Provides hashes that are the same in every process, so that separate daemons choose the same slot
//! for a request.

pub(crate) use xxhash_rust::xxh3::xxh3_64 as of;

/// Combines two hashes, in this order.
#[inline]
pub(crate) fn join(first: u64, second: u64) -> u64 {
    let product = u128::from(first.rotate_left(23) ^ second) * 0x9e37_79b9_7f4a_7c15;
    (product as u64 ^ (product >> 64) as u64).wrapping_mul(0xd6e8_feb8_6659_fd93)
}
