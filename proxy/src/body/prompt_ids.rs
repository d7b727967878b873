//! Takes a prompt's token ids out of a worker's answer.
//!
//! They are the largest thing that the proxy handles. So they are searched once, and what is left for every
//! later step is a short answer with `null` in their place.

use std::sync::LazyLock;

use bytes::Bytes;
use memchr::memmem::Finder;
use multiversion::multiversion;

/// In generated text, the quotes would be escaped.
const START: &[u8] = br#""prompt_token_ids":["#;

/// The answer without its first list of ids, and that list as a slice of it. `None` unless it has one that is not empty.
pub(crate) fn split_off_ids(answer: &Bytes) -> Option<(Bytes, Bytes)> {
    let start = find_bracket(&[], answer)?;
    let end = start + memchr::memchr(b']', &answer[start..])? + 1;
    let rest = || [&answer[..start], b"null", &answer[end..]].concat().into();
    (end - start > "[]".len()).then(|| (rest(), answer.slice(start..end)))
}

/// A list at four bits a character, for a stream that keeps it for minutes and hardly ever reads it.
#[derive(Default)]
pub(crate) struct PackedIds(Vec<u8>);

impl PackedIds {
    /// By their distance from the comma in ASCII. Anything further is read as a space, the brackets too.
    const CHARACTERS: &[u8; 16] = b",-./0123456789: ";
    const PADDING: u8 = b':';

    pub fn bytes(&self) -> usize {
        self.0.capacity()
    }

    pub fn shrink_to_fit(&mut self) {
        self.0.shrink_to_fit();
    }

    pub fn parse(&self) -> Option<Vec<u32>> {
        let halves = self.0.iter().flat_map(|byte| [byte & 15, byte >> 4]);
        let text = halves
            .map(|half| Self::CHARACTERS[usize::from(half)])
            .filter(|&character| character != Self::PADDING);
        serde_json::from_slice(&Vec::from_iter(
            [b'['].into_iter().chain(text).chain([b']']),
        ))
        .ok()
    }

    /// Takes the text of the list, piece by piece.
    pub fn push(&mut self, piece: &[u8]) {
        let (pairs, odd) = piece.as_chunks();
        self.0.reserve(piece.len().div_ceil(2));
        pack(pairs, &mut self.0);
        let last = odd.first().map(|&last| [last, Self::PADDING]);
        pack(last.as_slice(), &mut self.0);
    }
}

/// Each pair is read as one number, which lets the compiler use vector instructions.
#[multiversion(targets("x86_64+avx512bw+avx512vl", "x86_64+avx2"))]
fn pack(pairs: &[[u8; 2]], packed: &mut Vec<u8>) {
    let half = |character: u16| character.wrapping_sub(b','.into()).min(15);
    packed.extend(pairs.iter().map(|&pair| {
        let pair = u16::from_le_bytes(pair);
        (half(pair & 0xff) | half(pair >> 8) << 4) as u8
    }));
}

/// Takes the first list of ids out of a stream, however that is divided.
#[derive(Default)]
pub(crate) struct IdFilter {
    /// The last bytes before the list, in which its name may have begun.
    last: [u8; START.len()],
    list: PackedIds,
    /// How much of the list has passed.
    length: usize,
    has_ended: bool,
}

impl IdFilter {
    /// Gives `keep` what remains of this piece.
    pub fn pass(&mut self, mut piece: &[u8], mut keep: impl FnMut(&[u8])) {
        if self.length == 0 {
            let Some(bracket) = find_bracket(&self.last, piece) else {
                let new = &piece[piece.len().saturating_sub(START.len())..];
                self.last.rotate_left(new.len());
                self.last[START.len() - new.len()..].copy_from_slice(new);
                return keep(piece);
            };
            keep(&piece[..bracket]);
            keep(b"null");
            piece = &piece[bracket..];
        }
        if !self.has_ended {
            let end = memchr::memchr(b']', piece).map(|bracket| bracket + 1);
            let (list, rest) = piece.split_at(end.unwrap_or(piece.len()));
            self.list.push(list);
            self.length += list.len();
            (self.has_ended, piece) = (end.is_some(), rest);
        }
        keep(piece);
    }

    pub fn taken_bytes(&self) -> usize {
        self.length
    }

    /// `None` unless a whole list has passed, and it is not empty.
    pub fn into_ids(self) -> Option<PackedIds> {
        (self.has_ended && self.length > "[]".len()).then_some(self.list)
    }
}

/// Where in the piece the list opens.
fn find_bracket(last: &[u8], piece: &[u8]) -> Option<usize> {
    static FINDER: LazyLock<Finder<'_>> = LazyLock::new(|| Finder::new(START));
    let across = (1..START.len()).find(|&length| {
        let (earlier, later) = START.split_at(START.len() - length);
        piece.first() == later.first() && piece.starts_with(later) && last.ends_with(earlier)
    });
    let end = across.or_else(|| Some(FINDER.find(piece)? + START.len()))?;
    Some(end - 1)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::util::pieces::pieces;

    #[test]
    fn the_first_list_is_taken_out_however_the_answer_is_divided() {
        let answer = r#"{"text":"\"prompt_token_ids\":[9]","prompt_token_ids":null,"c":[{"prompt_token_ids":[1,22,333]}],"prompt_token_ids":[4]}"#;
        let mut rng = fastrand::Rng::with_seed(1);
        for most in (0..200).chain([6; 200]) {
            let steps = [(); 5].map(|()| rng.u8(..=most));
            let (mut filter, mut rest) = (IdFilter::default(), Vec::new());
            for piece in pieces(answer.as_bytes(), &steps) {
                filter.pass(piece, |kept| rest.extend_from_slice(kept));
            }
            assert_eq!(
                rest,
                answer.replace("[1,22,333]", "null").as_bytes(),
                "{steps:?}"
            );
            assert_eq!(
                split_off_ids(&answer.into()),
                Some((rest.into(), "[1,22,333]".into()))
            );
            assert_eq!(filter.into_ids().unwrap().parse(), Some(vec![1, 22, 333]));
        }
    }

    #[test]
    fn packing_halves_a_list_and_turns_nothing_else_into_ids() {
        let pack = |list: &str| {
            let mut ids = PackedIds::default();
            ids.push(list.as_bytes());
            ids
        };
        let ids = Vec::from_iter(0..10_000);
        let list = format!("{ids:?}");
        assert!(pack(&list).bytes() <= list.len() / 2 + 1);
        assert_eq!(pack(&list).parse(), Some(ids));
        for list in ["[1,null]", "[-1]", "[1.5]", "[1e5]", "[1 2]"] {
            assert_eq!(pack(list).parse(), None, "{list}");
        }
    }

    #[test]
    fn a_list_that_is_empty_or_unfinished_gives_no_ids() {
        for answer in [
            r#"{"prompt_token_ids":[]}"#,
            r#"{"prompt_token_ids":[1,2"#,
            "{}",
        ] {
            let mut filter = IdFilter::default();
            filter.pass(answer.as_bytes(), |_| ());
            assert!(filter.into_ids().is_none(), "{answer}");
            assert_eq!(split_off_ids(&answer.into()), None);
        }
    }
}
