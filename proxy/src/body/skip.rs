//! Passes over the long, plain stretches of a prompt a block at a time.
//!
//! Each byte is judged by its neighbours with no branch, which the compiler turns into vector
//! instructions. The widest that the CPU has are chosen at run time.

use multiversion::multiversion;

const BLOCK: usize = 64;

/// How many bytes of `bytes[1..bytes.len() - 1]`, in whole blocks, have none that is `odd` between
/// its two neighbours.
#[inline(always)]
fn plain_blocks(bytes: &[u8], odd: impl Fn(u8, u8, u8) -> bool) -> usize {
    let mut length = 0;
    while let Some(window) = bytes[length..].first_chunk::<{ BLOCK + 2 }>() {
        let mut oddities = 0;
        for at in 0..BLOCK {
            oddities |= u8::from(odd(window[at], window[at + 1], window[at + 2]));
        }
        if oddities != 0 {
            break;
        }
        length += BLOCK;
    }
    length
}

/// How far a string certainly goes on, from the third of these bytes. A quote after exactly one
/// backslash is part of it.
#[multiversion(targets("x86_64+avx512bw+avx512vl", "x86_64+avx2"))]
pub(super) fn text(bytes: &[u8]) -> usize {
    plain_blocks(bytes, |second_before, before, byte| {
        (byte == b'"') & ((before != b'\\') | (second_before == b'\\'))
    })
}

/// Given a list from the start of an element, the length of a run of whole numbers, each with its
/// comma after it.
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
