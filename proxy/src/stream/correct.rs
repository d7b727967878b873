//! The stage that corrects what decode's answer says about the prompt: the cache counts in its `usage`, which
//! clients are billed from.
//!
//! The true counts are prefill's. Decode is never told of the writes, and cannot be told of the hits
//! when the legs are concurrent, when its release is old, or when it serves from a cache that we warmed.

use std::{
    future::poll_fn,
    pin::Pin,
    rc::Rc,
    sync::{Arc, LazyLock, Once},
    task::{Context, Poll, ready},
    time::Duration,
};

use bytes::Bytes;
use memchr::memmem::Finder;
use tokio::{
    sync::oneshot::{self, error::TryRecvError},
    time::{Sleep, sleep},
};
use tracing::warn;

use super::{
    Events,
    edits::Edits,
    event,
    usage::{Document, Usage},
};
use crate::{body::Api, fleet::Worker, observe::series, request::ShardContext};

/// How long a `usage` waits for the answer of a concurrent prefill leg, whose engine has finished.
const MAX_WAIT: Duration = Duration::from_secs(2);

/// Text that has neither of these is not parsed. The first begins a cache count's name in every API.
static CACHE_COUNT: LazyLock<Finder<'_>> = LazyLock::new(|| Finder::new(b"\"cache"));
static PARAMS: LazyLock<Finder<'_>> = LazyLock::new(|| Finder::new(b"\"remote_block_ids\""));

/// What prefill's answer says about the prompt. A count that it does not give is 0.
#[derive(Clone, Copy, Default)]
pub(crate) struct PromptCounts {
    pub cached: u64,
    pub written: u64,
    pub length: u64,
}

impl PromptCounts {
    /// `in_params` are the hits that the answer's params give. Also returns whether any were given.
    pub fn read(api: Api, answer: &[u8], in_params: Option<u64>) -> (Self, bool) {
        // These answers repeat objects that the client or the model wrote, so no quick search will do.
        let usage = match api {
            Api::Responses | Api::Messages => Usage::in_document(answer),
            _ => Usage::first_in(answer),
        };
        let [cached, written] = usage.as_ref().map_or([None; 2], Usage::cached_and_written);
        let length = usage.and_then(|usage| usage.prompt());
        let cached = in_params.or(cached);
        let counts = Self {
            cached: cached.unwrap_or(0),
            written: written.unwrap_or(0),
            length: length.unwrap_or(0),
        };
        (counts, cached.is_some())
    }
}

#[derive(Default)]
pub(crate) struct Correction {
    /// They are 0 until prefill has reported them.
    counts: PromptCounts,
    /// Present while that report is awaited.
    report: Option<oneshot::Receiver<PromptCounts>>,
    patience: Option<Pin<Box<Sleep>>>,
    /// Present until decode's count of the prompt has been compared with prefill's.
    unchecked: Option<(Rc<ShardContext>, Arc<Worker>)>,
    /// Decode's prompt has this many tokens after prefill's.
    pub added_tokens: u64,
}

impl From<PromptCounts> for Correction {
    fn from(counts: PromptCounts) -> Self {
        Self {
            counts,
            ..Self::default()
        }
    }
}

impl Correction {
    pub fn channel() -> (oneshot::Sender<PromptCounts>, Self) {
        let (sender, report) = oneshot::channel();
        let correction = Self {
            report: Some(report),
            ..Self::default()
        };
        (sender, correction)
    }

    /// Has the prompt's length in this worker's answer compared with prefill's.
    pub fn checking(mut self, context: &Rc<ShardContext>, decode: &Arc<Worker>) -> Self {
        self.unchecked = Some((context.clone(), decode.clone()));
        self
    }

    /// Corrects an answer that is not a stream.
    pub async fn correct_json(mut self, json: Bytes) -> Bytes {
        let mut edits = Edits::of(&json);
        poll_fn(|cx| self.poll_edits(cx, &json, &mut edits)).await;
        if edits.is_empty() {
            return json;
        }
        let mut corrected = Vec::new();
        edits.write(&mut corrected);
        corrected.into()
    }

    /// Corrects whole events in place. It is pending only if one of them has a cache count.
    #[inline]
    pub fn poll_correct(&mut self, cx: &mut Context<'_>, events: &mut Events) -> Poll<()> {
        if Usage::may_be_in(&events.bytes) {
            self.poll_rewrite(cx, events)
        } else {
            Poll::Ready(())
        }
    }

    fn poll_rewrite(&mut self, cx: &mut Context<'_>, events: &mut Events) -> Poll<()> {
        let mut all = Edits::of(&events.bytes);
        let may_need_edits = |data: &&[u8]| Usage::may_be_in(data) || PARAMS.find(data).is_some();
        for (_, event) in events.iter() {
            if let Some(data) = event::data(event).filter(may_need_edits) {
                ready!(self.poll_edits(cx, data, &mut all));
            }
        }
        if !all.is_empty() {
            let mut corrected = Vec::with_capacity(events.bytes.len());
            all.write(&mut corrected);
            *events = Events::new(corrected).ending(events.outcome);
        }
        Poll::Ready(())
    }

    fn poll_edits(&mut self, cx: &mut Context<'_>, json: &[u8], edits: &mut Edits<'_>) -> Poll<()> {
        let may_need_edits = CACHE_COUNT.find(json).or_else(|| PARAMS.find(json));
        let document = may_need_edits.and_then(|_| Document::parse(json));
        let usage = document
            .as_ref()
            .and_then(|document| document.usage.as_ref());
        if let Some(usage) = usage.filter(|usage| usage.cached_and_written()[0].is_some()) {
            let counts = ready!(self.poll_counts(cx));
            usage.correct(counts.cached, counts.written, edits);
        }
        if let Some(params) = document.and_then(|document| document.kv_transfer_params) {
            warn_of_pinned_blocks();
            edits.replace(Some(params), "null");
        }
        self.compare_lengths(json);
        Poll::Ready(())
    }

    /// If the legs had different prompts, decode has cached KV under tokens that it is not for.
    fn compare_lengths(&mut self, json: &[u8]) {
        let prefill = self.known().length;
        let differs = |length: &u64| ![0, prefill + self.added_tokens].contains(length);
        // The quick search can be misled by a tool's input, so a difference is confirmed.
        if prefill > 0
            && self.unchecked.is_some()
            && Usage::prompt_tokens_in(json).filter(differs).is_some()
            && let Some(decode) = Usage::in_document(json).and_then(|usage| usage.prompt())
            && differs(&decode)
            && let Some((context, worker)) = self.unchecked.take()
        {
            warn!(
                "decode worker {} made {decode} tokens of a prompt of which prefill made {prefill}, so its answer may be wrong and its cache is given up",
                worker.name
            );
            let settings = &context.fleet.settings;
            settings.abandon_cache(&worker, series::UNEQUAL_PROMPTS);
        }
    }

    /// The counts are 0 if they have not come yet.
    pub fn known(&mut self) -> PromptCounts {
        match self.report.as_mut().map(oneshot::Receiver::try_recv) {
            None | Some(Err(TryRecvError::Empty)) => {}
            Some(reported) => self.stop_waiting(reported.ok()),
        }
        self.counts
    }

    fn poll_counts(&mut self, cx: &mut Context<'_>) -> Poll<PromptCounts> {
        match self.report.as_mut().map(|report| Pin::new(report).poll(cx)) {
            None => {}
            Some(Poll::Ready(reported)) => self.stop_waiting(reported.ok()),
            Some(Poll::Pending) => {
                let patience = self
                    .patience
                    .get_or_insert_with(|| Box::pin(sleep(MAX_WAIT)));
                ready!(patience.as_mut().poll(cx));
                self.stop_waiting(None);
            }
        }
        Poll::Ready(self.counts)
    }

    fn stop_waiting(&mut self, counts: Option<PromptCounts>) {
        self.counts = counts.unwrap_or_default();
        (self.report, self.patience) = (None, None);
    }
}

fn warn_of_pinned_blocks() {
    static WARNED: Once = Once::new();
    WARNED.call_once(|| {
        warn!("a decode worker pins each request's blocks for a later turn, which the proxy never uses: turn bidirectional_kv_xfer off");
    });
}

#[cfg(test)]
mod tests {
    use std::task::Waker;

    use super::*;

    #[test]
    fn only_the_counts_in_usage_change() {
        // `@` is the hits, `%` the writes, and `#` the rest of Messages' 300 prompt tokens.
        for event in [
            r#"data: {"a":0.70,"usage":{"prompt_tokens_details":{ "cached_tokens": @ }}}"#,
            r#"data: {"usage":{"prompt_tokens_details":{"cached_tokens":@,"created_cache_tokens":%}}}"#,
            r#"data:{"response":{"metadata":{"cached_tokens":7},"usage":{"input_tokens":300,"input_tokens_details":{"cache_write_tokens":%,"cached_tokens":@,"cached_tokens_per_turn":[@]}}}}"#,
            r#"data: {"usage":{"input_tokens":#,"cache_read_input_tokens":@,"cache_creation_input_tokens":%}}"#,
            r#"data: {"message":{"usage":{"cache_creation_input_tokens":%,"cache_read_input_tokens":@,"input_tokens":#}}}"#,
            "data: {\"usage\":{\"prompt_tokens_details\":{\"cached_tokens\":@}}}\nid: 7",
            r#"data: {"content":[{"input":{"usage":{"cache_read_input_tokens":7}}}]}"#,
            r#"data: {"text":"cache","usage":{"prompt_tokens_details":{"cached_tokens":null}}}"#,
            r#"data: {"usage":{"prompt_tokens_details":{"cached_tokens":7"#,
        ] {
            let stream = |cached: u64, written: u64| {
                let event = (event.replace('@', &cached.to_string()))
                    .replace('%', &written.to_string())
                    .replace('#', &(300 - cached - written).to_string());
                format!(": \"cache\n\nevent: x\r\n{event}\r\n\r\ndata: [DONE]\n\n")
            };
            let (mut events, cx) = (
                Events::new(stream(7, 288)),
                &mut Context::from_waker(Waker::noop()),
            );
            let mut correction = Correction::from(PromptCounts {
                cached: 256,
                written: 32,
                length: 300,
            });
            assert!(correction.poll_correct(cx, &mut events).is_ready());
            assert_eq!(events.bytes, stream(256, 32));
        }
    }
}
