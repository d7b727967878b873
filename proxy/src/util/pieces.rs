//! Cuts a stream as a network might, for the tests and fuzzers of parsers.

/// Each piece is one byte longer than its step, and the steps repeat. With no steps, the stream
/// comes whole.
pub(crate) fn pieces<'a>(mut stream: &'a [u8], steps: &[u8]) -> impl Iterator<Item = &'a [u8]> {
    let mut lengths = steps.iter().cycle().map(|&step| usize::from(step) + 1);
    std::iter::from_fn(move || {
        let length = lengths.next().unwrap_or(usize::MAX).min(stream.len());
        stream.split_off(..length).filter(|piece| !piece.is_empty())
    })
}
