//! Takes a prompt's token ids out of a worker's answer as it arrives.
//!
//! They are the largest thing that the proxy handles. So they are searched once, while they are in the CPU's
//! cache, and what is left for every later step is a short answer with `null` in their place.

use std::sync::LazyLock;

use bytes::Bytes;
use memchr::memmem::Finder;

/// In generated text, the quotes would be escaped.
const START: &[u8] = br#""prompt_token_ids":["#;

const MIN_PIECE: usize = 1 << 10;

/// A JSON list, in the pieces in which it came.
#[derive(Clone, Debug, Default)]
pub(crate) struct PromptIds {
    pieces: Vec<Bytes>,
    bytes: usize,
}

impl PromptIds {
    /// It copies, as a slice would keep the shard's read buffer. Small pieces are joined, which bounds their number.
    fn push(&mut self, piece: &[u8]) {
        let small = self
            .pieces
            .pop_if(|last| last.len() < MIN_PIECE)
            .unwrap_or_default();
        self.pieces.push([&small, piece].concat().into());
        self.bytes += piece.len();
    }

    pub fn pieces(&self) -> &[Bytes] {
        &self.pieces
    }

    pub fn bytes(&self) -> usize {
        self.bytes
    }

    pub fn count(&self) -> usize {
        let commas = self
            .pieces
            .iter()
            .map(|piece| memchr::memchr_iter(b',', piece).count());
        commas.sum::<usize>() + 1
    }

    pub fn parse(&self) -> Option<Vec<u32>> {
        serde_json::from_slice(&self.pieces.concat()).ok()
    }
}

impl From<String> for PromptIds {
    fn from(list: String) -> Self {
        Self {
            bytes: list.len(),
            pieces: vec![list.into()],
        }
    }
}

/// Takes out the first list of ids, however the answer is divided.
pub(crate) enum IdFilter {
    /// With the last bytes so far, in which the list's name may have begun.
    Before([u8; START.len()]),
    Inside(PromptIds),
    After(PromptIds),
}

impl Default for IdFilter {
    fn default() -> Self {
        Self::Before([0; START.len()])
    }
}

impl IdFilter {
    /// Gives `keep` what remains of this piece.
    pub fn pass(&mut self, mut piece: &[u8], mut keep: impl FnMut(&[u8])) {
        if let Self::Before(last) = self {
            let Some(bracket) = find_bracket(last, piece) else {
                let new = &piece[piece.len().saturating_sub(last.len())..];
                last.rotate_left(new.len());
                last[START.len() - new.len()..].copy_from_slice(new);
                return keep(piece);
            };
            keep(&piece[..bracket]);
            keep(b"null");
            (*self, piece) = (Self::Inside(PromptIds::default()), &piece[bracket..]);
        }
        if let Self::Inside(ids) = self {
            let end = memchr::memchr(b']', piece).map(|bracket| bracket + 1);
            let (list, rest) = piece.split_at(end.unwrap_or(piece.len()));
            ids.push(list);
            if end.is_some() {
                *self = Self::After(std::mem::take(ids));
            }
            piece = rest;
        }
        keep(piece);
    }

    pub fn held_bytes(&self) -> usize {
        match self {
            Self::Before(_) => 0,
            Self::Inside(ids) | Self::After(ids) => ids.bytes(),
        }
    }

    /// `None` unless a whole list has passed, and it is not empty.
    pub fn into_ids(self) -> Option<PromptIds> {
        match self {
            Self::After(ids) if ids.bytes() > "[]".len() => Some(ids),
            _ => None,
        }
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
            let ids = filter.into_ids().unwrap();
            assert_eq!((ids.count(), ids.parse()), (3, Some(vec![1, 22, 333])));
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
        }
    }
}
