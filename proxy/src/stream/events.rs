//! Frames a stream of server-sent events (SSE) into [`Events`].

use std::mem::{replace, take};

use bytes::{Bytes, BytesMut};
use futures_util::stream::LocalBoxStream;
use smallvec::SmallVec;

use super::event::{self, Kind, classify};
use crate::error::{Fault, Outcome};

/// One event may hold a whole prompt's token ids, or a whole response.
pub(crate) const MAX_EVENT: usize = 16 << 20;

/// Whole events, with the place and the kind of each.
#[derive(Default)]
pub(crate) struct Events {
    pub bytes: Bytes,
    ends: SmallVec<[(u32, Kind); 2]>,
    /// Set on the events that end their stream.
    pub outcome: Option<Outcome>,
}

/// What every stage takes and gives. The item that ends the answer has an outcome.
pub(crate) type EventStream = LocalBoxStream<'static, Events>;

impl Events {
    pub fn new(whole: impl Into<Bytes>) -> Self {
        let (bytes, mut ends) = (whole.into(), SmallVec::new());
        let (mut start, mut from) = (0, 0);
        while let Some(found) = memchr::memchr(b'\n', &bytes[from..]) {
            // Nearly every event is one line and an empty one.
            let newline = from + found;
            let is_doubled = !ends_event(&bytes, newline) && bytes.get(newline + 1) == Some(&b'\n');
            from = newline + 1 + usize::from(is_doubled);
            if is_doubled || ends_event(&bytes, newline) {
                ends.push((from as u32, classify(&bytes[start..from])));
                start = from;
            }
        }
        Self {
            bytes,
            ends,
            outcome: None,
        }
    }

    pub fn ending(self, outcome: Option<Outcome>) -> Self {
        Self { outcome, ..self }
    }

    pub fn append(&mut self, more: Self) {
        if self.bytes.is_empty() {
            *self = more;
            return;
        }
        let mut bytes = BytesMut::from(take(&mut self.bytes));
        let moved = |(end, kind)| (bytes.len() as u32 + end, kind);
        self.ends.extend(more.ends.into_iter().map(moved));
        bytes.extend_from_slice(&more.bytes);
        (self.bytes, self.outcome) = (bytes.freeze(), self.outcome.or(more.outcome));
    }

    pub fn iter(&self) -> impl Iterator<Item = (Kind, &[u8])> {
        self.ends.iter().scan(0, |start, &(end, kind)| {
            let start = replace(start, end as usize);
            Some((kind, &self.bytes[start..end as usize]))
        })
    }

    /// Comments are not counted.
    pub fn count(&self) -> u64 {
        let kinds = self.ends.iter().map(|&(_, kind)| kind);
        kinds.filter(|&kind| kind != Kind::Comment).count() as u64
    }

    /// How the worker has ended its stream, if it has done so here.
    pub fn end(&self) -> Option<Outcome> {
        self.iter().find_map(|(kind, event)| match kind {
            Kind::End => Some(Outcome::Ok),
            Kind::Error if event::blames_request(event) => Some(Outcome::ClientError),
            Kind::Error => Some(Outcome::WorkerError),
            _ => None,
        })
    }
}

/// Lines end in LF or CRLF, and an empty one ends an event. `bytes` must begin with an event.
fn ends_event(bytes: &[u8], newline: usize) -> bool {
    matches!(
        bytes[..newline],
        [] | [b'\r'] | [.., b'\n'] | [.., b'\n', b'\r']
    )
}

/// Holds back the event that has begun to arrive but not ended.
#[derive(Default)]
pub(crate) struct Framer(BytesMut);

impl Framer {
    /// Returns the events that `chunk` completes. Workers send whole events, and those are not copied.
    #[inline]
    pub fn push(&mut self, chunk: Bytes) -> Result<Bytes, Fault> {
        let held = self.0.len();
        if held == 0 && chunk.ends_with(b"\n\n") {
            return Ok(chunk);
        }
        self.0.extend_from_slice(&chunk);
        let mut newlines = memchr::memrchr_iter(b'\n', &chunk).map(|place| held + place);
        let whole = newlines
            .find(|&newline| ends_event(&self.0, newline))
            .map_or(0, |last| last + 1);
        if self.0.len() - whole > MAX_EVENT {
            return Err(Fault::Unusable("an event of more than 16 MiB"));
        }
        if whole == 0 {
            return Ok(Bytes::new());
        }
        // The rest gets a buffer of its own, so that a quiet stream keeps none.
        let rest = BytesMut::from(&self.0[whole..]);
        Ok(replace(&mut self.0, rest).freeze().split_to(whole))
    }
}

/// Panics unless a stream gives the same events cut into pieces of `step` bytes as it does whole.
#[cfg(any(test, fuzzing))]
pub(crate) fn check_any_split(stream: &[u8], steps: &[u8]) {
    let mut expected = Vec::new();
    let mut event = Vec::new();
    for line in stream.split_inclusive(|&byte| byte == b'\n') {
        event.extend_from_slice(line);
        if matches!(line, b"\n" | b"\r\n") {
            expected.push(take(&mut event));
        }
    }

    let (mut framer, mut seen, mut passed) = (Framer::default(), Vec::new(), Vec::new());
    for chunk in crate::util::pieces::pieces(stream, steps).map(Bytes::copy_from_slice) {
        let events = Events::new(framer.push(chunk).expect("the input is short"));
        for (_, event) in events.iter() {
            let _never_panics = (event::is_role_chunk(event), event::blames_request(event));
            seen.push(event.to_vec());
        }
        passed.extend(events.bytes);
        assert_eq!(passed.len(), seen.iter().map(Vec::len).sum::<usize>());
    }
    assert_eq!(seen, expected);
    assert_eq!(passed, expected.concat());
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::util::testing::seeded(1024))]

        #[test]
        fn boundaries_do_not_depend_on_how_the_stream_is_split(
            stream in "(data: x|event: error|\n|\n|\r\n|\r|:){0,40}",
            steps in prop::collection::vec(0..12u8, 0..6),
        ) {
            check_any_split(stream.as_bytes(), &steps);
        }
    }

    #[test]
    fn an_endless_event_is_refused() {
        let mut framer = Framer::default();
        let megabyte = Bytes::from(vec![b'x'; 1 << 20]);
        let refused_at = (1..).find(|_| framer.push(megabyte.clone()).is_err());
        assert_eq!(refused_at, Some(17));
    }
}
