//! The simulated model. Each token follows from all tokens before it, so a prompt that ends with
//! some of an answer gets the rest of that answer.

/// Stands for a sequence's KV. Output follows from it, so the wrong KV gives the wrong text.
pub type Digest = u64;

/// UTF-8 has no byte 0xfe or 0xff, so no prompt's text makes ids like these. A word has a number in
/// its two low bytes. A fragment has one or two bytes of text there, and above them the count of
/// bytes that its last character still lacks.
const WORD: u32 = 0xff00_0000;
const FRAGMENT: u32 = 0xfe00_0000;
const KIND: u32 = 0xff00_0000;
/// A digest's low bits hold that count too.
const LACKING: u64 = 3;

pub(super) fn extend(kv: Digest, id: u32) -> Digest {
    let mixed = (kv ^ u64::from(id)).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    let lacking = if id & KIND == FRAGMENT { id >> 16 } else { 0 };
    (mixed ^ mixed >> 29) & !LACKING | u64::from(lacking) & LACKING
}

/// With `multibyte`, most tokens are fragments of Chinese characters and of emoji.
pub(super) fn next_token(kv: Digest, multibyte: bool) -> u32 {
    let random = (kv.wrapping_mul(0xd6e8_feb8_6659_fd93) >> 48) as u32;
    let fragment = |[first, second]: [u8; 2], lacking: u32| {
        FRAGMENT | lacking << 16 | u32::from(u16::from_le_bytes([first, second]))
    };
    let tail = 0x80 | (random >> 8) as u8 & 0x3f;
    match (multibyte, kv & LACKING, random % 4) {
        (false, _, _) | (_, 0, 0) => WORD | random,
        (_, 0, 1) => fragment([b' ', 0xe7], 2),
        (_, 0, 2) => fragment([0xe7, 0], 2),
        (_, 0, _) => fragment([0xf0, 0x9f], 2),
        (_, 1, 0) => fragment([tail, 0xe7], 2),
        (_, lacking, _) => fragment([tail, 0], lacking as u32 - 1),
    }
}

pub(super) fn generate(mut kv: Digest, multibyte: bool) -> impl Iterator<Item = u32> {
    std::iter::repeat_with(move || {
        let id = next_token(kv, multibyte);
        kv = extend(kv, id);
        id
    })
}

/// The text of any ids, a prompt's too. A broken character becomes U+FFFD.
pub fn decode(ids: impl IntoIterator<Item = u32>) -> String {
    let mut bytes = Vec::new();
    for id in ids {
        match id & KIND {
            WORD => bytes.extend(format!(" {:04x}", id as u16).bytes()),
            FRAGMENT => bytes.extend((id as u16).to_le_bytes()),
            _ => bytes.extend(id.to_le_bytes()),
        }
    }
    bytes.retain(|&byte| byte != 0);
    String::from_utf8_lossy(&bytes).into_owned()
}

/// What a worker without `--multibyte` generates from a prompt's KV.
pub fn text(kv: Digest, tokens: u64) -> String {
    decode(generate(kv, false).take(tokens as usize))
}
