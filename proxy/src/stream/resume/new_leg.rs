//! Holds back the start of a resumed stream's new leg, until it has shown that it goes on from the cut.

use super::{
    cut::{self, Detokenize},
    transcript::Transcript,
};
use crate::{
    body::Unresumable,
    error::Outcome,
    stream::{
        Events, MAX_EVENT,
        chunk::Chunk,
        event::{self, Kind},
    },
};

/// A parser that has given no text for this many tokens has lost its place.
const MAX_SILENT_TOKENS: usize = 32;

#[derive(Default)]
pub(super) struct NewLeg {
    pub held: Vec<u8>,
    pub outcome: Option<Outcome>,
    has_used_ids: bool,
    output_ids: Vec<u32>,
    text: String,
    has_last_token: bool,
}

impl NewLeg {
    /// `ids` are those that the leg was sent. Returns whether enough has come for [`Self::check_text`].
    pub fn push(
        &mut self,
        events: &Events,
        ids: &[u32],
        transcript: &Transcript,
    ) -> Result<bool, Unresumable> {
        self.held.extend_from_slice(&events.bytes);
        self.outcome = events.outcome;
        for (_, event) in events.iter().filter(|(kind, _)| *kind != Kind::Comment) {
            self.note(event, ids, transcript)?;
            if self.has_enough(transcript) {
                return Ok(true);
            }
        }
        if self.held.len() > 2 * MAX_EVENT {
            return Err(Unresumable::NoAnswer);
        }
        if self.output_ids.len() > MAX_SILENT_TOKENS {
            return Err(Unresumable::Parser);
        }
        Ok(false)
    }

    fn note(
        &mut self,
        event: &[u8],
        ids: &[u32],
        transcript: &Transcript,
    ) -> Result<(), Unresumable> {
        let chunk: Chunk<'_> = event::parse_data(event).ok_or(Unresumable::NoAnswer)?;
        // In some cases chat ignores the ids without a word, and begins its answer again.
        if !std::mem::replace(&mut self.has_used_ids, true) {
            let used = chunk.prompt_ids().ok_or(Unresumable::IdsIgnored)?;
            if !serde_json::from_str::<Vec<u32>>(used.get()).is_ok_and(|used| used == ids) {
                return Err(Unresumable::IdsIgnored);
            }
        }
        let Some(choice) = chunk.choices.first().filter(|_| needs_text(transcript)) else {
            return Ok(());
        };
        // The new parser takes these tokens for the start of an answer, and may read them otherwise.
        if choice.calls_tool() || choice.texts().any(|(field, _)| field != transcript.field) {
            return Err(Unresumable::Parser);
        }
        self.output_ids.extend(choice.ids().unwrap_or_default());
        self.text.extend(choice.texts().map(|(_, text)| text));
        self.has_last_token = choice.is_last();
        Ok(())
    }

    fn has_enough(&self, transcript: &Transcript) -> bool {
        let has_text = self.has_last_token || !self.text.trim().is_empty();
        self.has_used_ids && (has_text || !needs_text(transcript))
    }

    /// Checks that a parser has dropped nothing, as some do with white space at the start.
    pub async fn check_text(
        &self,
        ids: &[u32],
        transcript: &Transcript,
        detokenize: &impl Detokenize,
    ) -> Result<(), Unresumable> {
        if !needs_text(transcript) || !transcript.may_be_parsed() {
            return Ok(());
        }
        let is_whole = match &*self.text {
            // Only the end of the answer or a stop string gives no text at all.
            "" => self.output_ids.len() <= 1 || !transcript.settings.stop.is_empty(),
            sent => cut::text_after(ids, &self.output_ids, detokenize)
                .await?
                .is_some_and(|text| text.starts_with(sent)),
        };
        is_whole.then_some(()).ok_or(Unresumable::Parser)
    }
}

/// Completions have no parser, and a chat that has said nothing yet simply begins again.
fn needs_text(transcript: &Transcript) -> bool {
    transcript.settings.is_chat && !transcript.text.is_empty()
}
