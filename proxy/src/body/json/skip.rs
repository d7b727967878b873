//! Skips long runs of plain text or token ids 64 bytes at a time, so that a long prompt scans quickly.
//!
//! Each byte is tested against its neighbours with no branch, which the compiler turns into vector
//! instructions. The widest instructions that the CPU has are chosen at run time.

use multiversion::multiversion;

const BLOCK: usize = 64;

/// Returns the length of the leading full blocks of `bytes[1..]` in which `stops` is false for
/// every byte. `stops` is given the byte before, the byte itself and the byte after.
#[inline(always)]
fn plain_blocks(bytes: &[u8], stops: impl Fn(u8, u8, u8) -> bool) -> usize {
    let mut length = 0;
    while let Some(window) = bytes[length..].first_chunk::<{ BLOCK + 2 }>() {
        let mut must_stop = 0;
        for at in 0..BLOCK {
            must_stop |= u8::from(stops(window[at], window[at + 1], window[at + 2]));
        }
        if must_stop != 0 {
            break;
        }
        length += BLOCK;
    }
    length
}

/// Most names end within 16 bytes, and testing those as one number costs less than a call.
#[inline]
pub(super) fn next_quote(bytes: &[u8]) -> Option<usize> {
    const EACH_BYTE: u128 = u128::MAX / 255;
    if let Some(&first) = bytes.first_chunk() {
        let others = u128::from_le_bytes(first) ^ (EACH_BYTE * u128::from(b'"'));
        // The lowest bit that is set lies in the first byte that has become 0.
        let quotes = others.wrapping_sub(EACH_BYTE) & !others & (EACH_BYTE << 7);
        if quotes != 0 {
            return Some(quotes.trailing_zeros() as usize / 8);
        }
    }
    memchr::memchr(b'"', bytes)
}

/// Returns how many bytes, from the third on, are certainly still inside a string. A quote after
/// exactly one backslash does not end the string.
#[multiversion(targets("x86_64+avx512bw+avx512vl", "x86_64+avx2"))]
pub(super) fn text(bytes: &[u8]) -> usize {
    plain_blocks(bytes, |second_before, before, byte| {
        (byte == b'"') & ((before != b'\\') | (second_before == b'\\'))
    })
}

/// `bytes` starts at an element of a list. Returns the length of a run of whole numbers that are
/// each followed by a comma.
#[multiversion(targets("x86_64+avx512bw+avx512vl", "x86_64+avx2"))]
pub(super) fn token_ids(bytes: &[u8]) -> usize {
    let is_digit = |byte: u8| byte.wrapping_sub(b'0') < 10;
    if !matches!(bytes.first(), Some(b'1'..=b'9')) {
        return 0;
    }
    let plain = plain_blocks(bytes, |before, byte, after| {
        let leading_zero = (byte == b'0') & !is_digit(before) & is_digit(after);
        let separator = ((byte == b',') & is_digit(before)) | ((byte == b' ') & (before == b','));
        leading_zero | !(is_digit(byte) | separator)
    });
    memchr::memrchr(b',', &bytes[..=plain]).map_or(0, |comma| comma + 1)
}
