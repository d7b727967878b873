//! Chooses how many of a stream's ids a new leg is given.
//!
//! Keeping all of them is wrong in two ways. If they end inside a character, vLLM puts the whole
//! prompt into the next chunk. And with stop strings, their text is ahead of what the client has.

use super::transcript::Transcript;
use crate::{body::Unresumable, stream::chunk::Field};

/// How many ids go before those whose text is wanted. A token's text can depend on its neighbours.
const CONTEXT: usize = 8;
/// The most ids that are dropped from the end. Each costs a call to a worker.
const MAX_DROPPED: usize = 32;

/// Gives the text of some ids, special tokens included.
pub(super) trait Detokenize: AsyncFn(&[u32]) -> Result<String, Unresumable> {}
impl<F: AsyncFn(&[u32]) -> Result<String, Unresumable>> Detokenize for F {}

#[derive(Debug, Default, PartialEq)]
pub(super) struct Cut {
    pub kept: usize,
    /// The part of the kept ids' text that the client lacks.
    pub unsent: String,
}

pub(super) async fn find(
    transcript: &Transcript,
    prompt: &[u32],
    detokenize: &impl Detokenize,
) -> Result<Cut, Unresumable> {
    let (settings, output) = (&transcript.settings, &transcript.output_ids[..]);
    // A client that has a token's id or its logprobs cannot have that token taken back.
    let keeps_all = (settings.wants_ids || settings.wants_logprobs) && !output.is_empty();
    if transcript.text.is_empty() && !keeps_all {
        return Ok(Cut::default());
    }
    let most = if keeps_all || !settings.stop.is_empty() {
        output.len()
    } else {
        transcript.last_text.end
    };
    let context = last_ids(prompt);
    // A lone token whose text has come leaves nothing unsent. This needs no comparison of texts, so
    // it also works after special tokens, which streams leave out.
    if settings.stop.is_empty()
        && !transcript.may_be_parsed()
        && transcript.last_text == (most.saturating_sub(1)..most)
        && !is_unfinished(&detokenize(last_ids(&[context, &output[..most]].concat())).await?)
    {
        let unsent = String::new();
        return Ok(Cut { kept: most, unsent });
    }

    let before = detokenize(context).await?;
    let may_drop = if keeps_all { 0 } else { MAX_DROPPED };
    for kept in (most.saturating_sub(may_drop)..=most).rev() {
        let text = detokenize(&[context, &output[..kept]].concat()).await?;
        if is_unfinished(&text) {
            continue;
        }
        let text = text.strip_prefix(&before).ok_or(Unresumable::NoSafeCut)?;
        let unsent = find_unsent(transcript, text, kept).ok_or(Unresumable::NoSafeCut)?;
        if settings.has_tools || transcript.field == Field::Reasoning {
            // Anything else may be the start of a marker, which the new leg's parser must see whole.
            if !unsent.trim().is_empty() {
                continue;
            }
        } else if unsent.chars().count() > settings.lag {
            // vLLM would have sent some of this by now, so it must hold a special token.
            return Err(Unresumable::NoSafeCut);
        }
        let may_have_begun = |stop: &String| ends_with_start_of(text, stop);
        if !settings.stop.iter().any(may_have_begun) {
            let unsent = unsent.to_owned();
            return Ok(Cut { kept, unsent });
        }
    }
    Err(Unresumable::NoSafeCut)
}

/// The text that `ids` add to the ids before them.
pub(super) async fn text_after(
    before: &[u32],
    ids: &[u32],
    detokenize: &impl Detokenize,
) -> Result<Option<String>, Unresumable> {
    let context = last_ids(before);
    let start = detokenize(context).await?;
    let whole = detokenize(&[context, ids].concat()).await?;
    Ok(whole.strip_prefix(&start).map(str::to_owned))
}

fn last_ids(ids: &[u32]) -> &[u32] {
    &ids[ids.len().saturating_sub(CONTEXT)..]
}

fn is_unfinished(text: &str) -> bool {
    text.ends_with(char::REPLACEMENT_CHARACTER)
}

/// What follows the client's text in the text of the kept ids.
fn find_unsent<'a>(transcript: &Transcript, text: &'a str, kept: usize) -> Option<&'a str> {
    let sent = &*transcript.text;
    if sent.is_empty() || !transcript.may_be_parsed() {
        return text.strip_prefix(sent);
    }
    // Markers and earlier fields come first. Unless the client's text must be at the very end, a
    // second match leaves it open which one is meant.
    let start = text.rfind(sent)?;
    let is_at_end = transcript.settings.stop.is_empty() && kept <= transcript.last_text.end;
    (is_at_end || text.find(sent) == Some(start)).then(|| &text[start + sent.len()..])
}

/// The new leg would miss a stop string that begins in its prompt.
pub(in crate::stream) fn ends_with_start_of(text: &str, stop: &str) -> bool {
    let mut starts = stop.char_indices().skip(1).map(|(end, _)| &stop[..end]);
    starts.any(|start| text.ends_with(start))
}
