//! Turns one choice's tokens into the pieces of text that vLLM would stream.

use crate::sim::{
    model::{self, Digest},
    request::Request,
};

/// A character has at most this many tokens.
const PROMPT_END: usize = 4;

pub(crate) struct Sequence<'a> {
    request: &'a Request,
    kv: Digest,
    multibyte: bool,
    pub generated: u64,
    /// The ids whose text does not yet end with a whole character.
    undecoded: Vec<u32>,
    /// Text that may yet turn out to begin a stop string, or that has been sent.
    text: String,
    sent: usize,
}

pub(crate) struct Step {
    pub id: u32,
    pub text: String,
    pub finish_reason: Option<&'static str>,
}

fn is_unfinished(text: &str) -> bool {
    text.ends_with(char::REPLACEMENT_CHARACTER)
}

impl<'a> Sequence<'a> {
    pub fn new(request: &'a Request, kv: Digest, multibyte: bool) -> Self {
        // vLLM takes a prompt that ends inside a character for text that it has yet to send.
        let prompt = request.returned_ids.as_deref().unwrap_or_default();
        let end = &prompt[prompt.len().saturating_sub(PROMPT_END)..];
        let leaks = is_unfinished(&model::decode(end.iter().copied()));
        Self {
            request,
            kv,
            multibyte,
            generated: 0,
            undecoded: if leaks { prompt.to_vec() } else { Vec::new() },
            text: String::new(),
            sent: 0,
        }
    }

    pub fn step(&mut self) -> Step {
        let id = model::next_token(self.kv, self.multibyte);
        (self.kv, self.generated) = (model::extend(self.kv, id), self.generated + 1);
        self.undecoded.push(id);
        let decoded = model::decode(self.undecoded.iter().copied());
        if !is_unfinished(&decoded) {
            self.undecoded.clear();
            self.text += &decoded;
        }

        let stops = &self.request.stop;
        let unsent = &self.text[self.sent..];
        let stop = stops.iter().filter_map(|stop| unsent.find(stop)).min();
        let (length, finish_reason) = match stop {
            Some(start) => (start, Some("stop")),
            None if self.generated == self.request.max_tokens => (unsent.len(), Some("length")),
            None => {
                let longest = stops.iter().map(|stop| stop.chars().count()).max();
                let held = unsent
                    .chars()
                    .rev()
                    .take(longest.unwrap_or(0).saturating_sub(1));
                (unsent.len() - held.map(char::len_utf8).sum::<usize>(), None)
            }
        };
        let text = unsent[..length].to_owned();
        self.sent += length;
        Step {
            id,
            text,
            finish_reason,
        }
    }
}
