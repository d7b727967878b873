//! Notes what a stream has told its client, and makes the events of all its legs read as one stream.

use std::ops::Range;

use serde_json::{Value, json};

use super::pattern::{Pattern, Token};
use crate::{
    body::{PackedIds, StreamSettings, Unresumable},
    stream::{
        chunk::{Choice, Chunk, DONE, Envelope, Field},
        edits::Edits,
        event,
    },
};

#[derive(Default)]
pub(in crate::stream) struct Transcript {
    pub settings: StreamSettings,
    envelope: Option<Envelope>,
    /// What the first leg's latest chunks with text have had in common.
    pattern: Option<Pattern>,
    prompt_ids: Option<PackedIds>,
    pub output_ids: Vec<u32>,
    /// The field that the client last got text in, and all its text since that field began.
    pub(super) field: Field,
    pub text: String,
    /// The places in `output_ids` of the last chunk that had text.
    pub last_text: Range<usize>,
    /// The same, from the first chunk with reasoning to the last.
    reasoning: Range<usize>,
    /// A parser on the worker has shown itself, so the client's text may lack some of the ids' text.
    has_met_parser: bool,
    /// How many of the output's ids are in the current leg's prompt. `None` for the first leg.
    kept: Option<usize>,
    pub has_last_token: bool,
    has_usage: bool,
    /// Once this is set, no more text is noted.
    pub obstacle: Option<Unresumable>,
}

impl Transcript {
    pub fn new(settings: StreamSettings) -> Self {
        Self {
            settings,
            ..Self::default()
        }
    }

    /// For a stream whose first event no longer has these ids.
    pub fn with_prompt(self, mut prompt_ids: Option<PackedIds>) -> Self {
        prompt_ids.iter_mut().for_each(PackedIds::shrink_to_fit);
        Self { prompt_ids, ..self }
    }

    /// Notes an event, and writes what the client is to get of it.
    pub fn pass(&mut self, event: &[u8], out: &mut Vec<u8>) {
        match self
            .pattern
            .as_ref()
            .and_then(|pattern| pattern.read(event))
        {
            Some(token) => self.pass_token(event, token, out),
            None => self.pass_chunk(event, out),
        }
    }

    fn pass_token(&mut self, event: &[u8], token: Token<'_>, out: &mut Vec<u8>) {
        if self.obstacle.is_none() {
            let place = self.output_ids.len();
            self.output_ids.push(token.id);
            self.note_text(token.field, &token.text, place..place + 1);
        }
        let ids = if self.settings.wants_ids {
            &event[token.list.clone()]
        } else {
            b"null"
        };
        for part in [&event[..token.list.start], ids, &event[token.list.end..]] {
            out.extend_from_slice(part);
        }
    }

    fn pass_chunk(&mut self, event: &[u8], out: &mut Vec<u8>) {
        let Some(chunk) = event::parse_data::<Chunk<'_>>(event) else {
            self.give_up(Unresumable::NoIds);
            return out.extend_from_slice(event);
        };
        self.note(&chunk);
        let (choice, wants_ids) = (chunk.choices.first(), self.settings.wants_ids);
        let is_resumed = self.kept.is_some();
        if !is_resumed && let Some(pattern) = Pattern::of(event, &chunk) {
            self.pattern = Some(pattern);
        }
        // vLLM sends a withheld chunk only for the sake of its ids or its logprobs.
        let is_unasked = |choice: &Choice<'_>| {
            (is_resumed && choice.only_names_role())
                || (!wants_ids && choice.is_withheld() && !choice.has_logprobs())
        };
        if choice.is_some_and(is_unasked) {
            return;
        }
        let mut edits = Edits::of(event);
        if !wants_ids {
            edits.replace(choice.and_then(|choice| choice.token_ids), "null");
        }
        if !wants_ids || is_resumed {
            edits.replace(chunk.prompt_ids(), "null");
        }
        if let Some((kept, envelope)) = self.kept.zip(self.envelope.as_ref()) {
            envelope.apply(&chunk, &mut edits);
            if let Some(Ok(usage)) = chunk.usage.map(|usage| usage.get().parse()) {
                edits.replace(chunk.usage, self.corrected(usage, kept).to_string());
            }
        }
        edits.write(out);
    }

    fn note(&mut self, chunk: &Chunk<'_>) {
        if self.envelope.is_none() {
            self.envelope = Some(Envelope::of(chunk));
            if let Some(ids) = chunk.prompt_ids() {
                self.prompt_ids
                    .insert(PackedIds::default())
                    .push(ids.get().as_bytes());
            } else if self.prompt_ids.is_none() {
                self.give_up(Unresumable::NoIds);
            }
        }
        match &chunk.choices[..] {
            [] => self.has_usage |= chunk.usage.is_some(),
            [choice] if choice.only_names_role() => {}
            [choice] => self.note_output(choice),
            _ => self.give_up(Unresumable::SeveralSequences),
        }
    }

    fn note_output(&mut self, choice: &Choice<'_>) {
        self.has_last_token |= choice.is_last();
        if choice.calls_tool() {
            self.give_up(Unresumable::ToolCall);
        }
        if self.obstacle.is_some() {
            return;
        }
        let Some(ids) = choice.ids() else {
            return self.give_up(Unresumable::NoIds);
        };
        let places = self.output_ids.len()..self.output_ids.len() + ids.len();
        self.output_ids.extend(ids);
        self.has_met_parser |= choice.is_withheld();
        for (field, text) in choice.texts() {
            self.note_text(field, text, places.clone());
        }
    }

    /// `places` are those of its chunk's ids.
    fn note_text(&mut self, field: Field, text: &str, places: Range<usize>) {
        if field != self.field {
            (self.field, self.has_met_parser) = (field, true);
            self.text.clear();
        }
        if field == Field::Reasoning {
            if self.reasoning.is_empty() {
                self.reasoning.start = places.start;
            }
            self.reasoning.end = places.end;
        }
        self.text.push_str(text);
        self.last_text = places;
    }

    /// Frees what was kept. Events still pass.
    pub fn give_up(&mut self, why: Unresumable) {
        self.obstacle.get_or_insert(why);
        (self.prompt_ids, self.output_ids, self.text) = Default::default();
    }

    /// The new leg counts the kept ids as prompt, and has not seen which of them were reasoning.
    fn corrected(&self, mut usage: Value, kept: usize) -> Value {
        let mut change = |path, change: &dyn Fn(u64) -> u64| {
            if let Some(count) = usage.pointer_mut(path)
                && let Some(old) = count.as_u64()
            {
                *count = change(old).into();
            }
        };
        let (kept, reasoning) = (kept as u64, self.reasoning.len() as u64);
        change("/prompt_tokens", &|count| count.saturating_sub(kept));
        change("/completion_tokens", &|count| count.saturating_add(kept));
        change("/completion_tokens_details/reasoning_tokens", &|_| {
            reasoning
        });
        usage
    }

    pub fn has_begun(&self) -> bool {
        self.envelope.is_some()
    }

    pub fn memory(&self) -> usize {
        self.prompt_ids.as_ref().map_or(0, PackedIds::bytes)
            + self.output_ids.capacity() * size_of::<u32>()
            + self.text.capacity()
    }

    pub fn prompt_ids(&self) -> Result<Vec<u32>, Unresumable> {
        self.prompt_ids
            .as_ref()
            .and_then(PackedIds::parse)
            .ok_or(Unresumable::NoIds)
    }

    /// Whether a parser may stand between the ids and the text.
    pub fn may_be_parsed(&self) -> bool {
        self.has_met_parser || self.settings.has_tools
    }

    /// Turns to a leg whose prompt ends with this many of the output's ids. `unsent` is the part of
    /// their text that the client lacks, which that leg will not send.
    pub fn begin_leg(&mut self, kept: usize, unsent: &str, out: &mut Vec<u8>) {
        (self.kept, self.pattern) = (Some(kept), None);
        self.output_ids.truncate(kept);
        self.last_text = kept..kept;
        self.reasoning.end = self.reasoning.end.min(kept);
        self.text.push_str(unsent);
        let Some(envelope) = self.envelope.as_ref().filter(|_| !unsent.is_empty()) else {
            return;
        };
        let mut choice = match (self.settings.is_chat, self.field) {
            (false, _) => json!({"text": unsent}),
            (true, Field::Content) => json!({"delta": {"content": unsent}}),
            (true, Field::Reasoning) => json!({"delta": {"reasoning": unsent}}),
        };
        (choice["index"], choice["finish_reason"]) = (0.into(), Value::Null);
        choice["token_ids"] = json!(self.settings.wants_ids.then_some([0; 0]));
        out.extend_from_slice(envelope.choice_event(&choice).as_bytes());
    }

    /// Ends a stream that broke off after its last token.
    pub fn close(&self, out: &mut Vec<u8>) -> Result<(), Unresumable> {
        if self.settings.wants_usage && !self.has_usage {
            self.obstacle.map_or(Ok(()), Err)?;
            let prompt = self.prompt_ids()?.len();
            let output = self.output_ids.len();
            let usage = json!({
                "prompt_tokens": prompt, "completion_tokens": output, "total_tokens": prompt + output,
            });
            if let Some(envelope) = &self.envelope {
                out.extend_from_slice(envelope.usage_event(&usage).as_bytes());
            }
        }
        out.extend_from_slice(DONE);
        Ok(())
    }
}
