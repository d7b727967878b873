//! Provides hashes that are the same in every process, so that separate daemons choose the same slot
//! for a request.

/// XXH3, with the widest vector instructions that the CPU has.
#[inline]
pub(crate) fn of(bytes: &[u8]) -> u64 {
    twox_hash::XxHash3_64::oneshot(bytes)
}

/// Combines two hashes, in this order.
#[inline]
pub(crate) fn join(first: u64, second: u64) -> u64 {
    let product = u128::from(first.rotate_left(23) ^ second) * 0x9e37_79b9_7f4a_7c15;
    (product as u64 ^ (product >> 64) as u64).wrapping_mul(0xd6e8_feb8_6659_fd93)
}

#[cfg(test)]
mod tests {
    #[test]
    fn hashes_of_every_length_are_those_that_other_releases_compute() {
        let bytes: Vec<_> = (0..5000_u32).map(|at| (at * at / 7) as u8).collect();
        let hashes = (0..=bytes.len()).map(|length| super::of(&bytes[..length]));
        assert_eq!(hashes.fold(0, u64::wrapping_add), 0x28366a5a2d743474);
    }
}
