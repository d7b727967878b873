//! Corrects the count of cached tokens in an answer's `usage`, which clients are billed from.
//!
//! The true count is prefill's. Decode reports it only if it was told, and it cannot be told when the
//! legs are concurrent, when its release is old, or when it serves from a cache that we warmed.

use std::{
    future::poll_fn,
    pin::Pin,
    sync::LazyLock,
    task::{Context, Poll, ready},
    time::Duration,
};

use bytes::Bytes;
use memchr::memmem::Finder;
use serde::Deserialize;
use serde_json::value::RawValue;
use tokio::{
    sync::oneshot::{self, error::TryRecvError},
    time::{Sleep, sleep},
};

use super::edits::Edits;

/// How long a `usage` waits for the answer of a concurrent prefill leg, whose engine has finished.
const MAX_WAIT: Duration = Duration::from_secs(2);

/// The count's name begins like this in every API. Text without it is not parsed.
static NAME: LazyLock<Finder<'_>> = LazyLock::new(|| Finder::new(b"\"cache"));

/// How many of the prompt's tokens prefill found in its cache. It is 0 if prefill does not say.
pub(super) enum PrefillHits {
    Awaited {
        report: oneshot::Receiver<Option<u64>>,
        patience: Option<Pin<Box<Sleep>>>,
    },
    Known(u64),
}

impl PrefillHits {
    pub fn channel() -> (oneshot::Sender<Option<u64>>, Self) {
        let (sender, report) = oneshot::channel();
        let patience = None;
        (sender, Self::Awaited { report, patience })
    }

    /// Corrects an answer that is not a stream.
    pub async fn correct_json(mut self, json: Bytes) -> Bytes {
        let Some(counts) = Counts::find(&json) else {
            return json;
        };
        let hits = poll_fn(|cx| self.poll_count(cx)).await;
        if counts.cached.value == hits {
            return json;
        }
        let mut corrected = Vec::new();
        counts.write(&json, hits, &mut corrected);
        corrected.into()
    }

    /// Corrects whole events in place. It is pending only if one of them has a count.
    pub fn poll_correct_events(&mut self, cx: &mut Context<'_>, events: &mut Bytes) -> Poll<()> {
        if NAME.find(events).is_none() {
            return Poll::Ready(());
        }
        let mut corrected = Vec::with_capacity(events.len());
        for line in events.split_inclusive(|&byte| byte == b'\n') {
            let data = line.strip_prefix(b"data:");
            match data.and_then(|data| Some((data, Counts::find(data)?))) {
                Some((data, counts)) => {
                    corrected.extend_from_slice(b"data:");
                    counts.write(data, ready!(self.poll_count(cx)), &mut corrected);
                }
                None => corrected.extend_from_slice(line),
            }
        }
        *events = corrected.into();
        Poll::Ready(())
    }

    /// The count, or 0 if it has not come yet.
    pub fn known(&mut self) -> u64 {
        if let Self::Awaited { report, .. } = self {
            let reported = report.try_recv();
            if reported != Err(TryRecvError::Empty) {
                *self = Self::Known(reported.ok().flatten().unwrap_or(0));
            }
        }
        match self {
            Self::Known(count) => *count,
            Self::Awaited { .. } => 0,
        }
    }

    fn poll_count(&mut self, cx: &mut Context<'_>) -> Poll<u64> {
        let count = match self {
            Self::Known(count) => *count,
            Self::Awaited { report, patience } => match Pin::new(report).poll(cx) {
                Poll::Ready(reported) => reported.ok().flatten().unwrap_or(0),
                Poll::Pending => {
                    let patience = patience.get_or_insert_with(|| Box::pin(sleep(MAX_WAIT)));
                    ready!(patience.as_mut().poll(cx));
                    0
                }
            },
        };
        *self = Self::Known(count);
        Poll::Ready(count)
    }
}

/// The cached tokens that an answer's `usage` reports.
pub(super) fn cached_tokens(json: &[u8]) -> Option<u64> {
    Counts::find(json).map(|counts| counts.cached.value)
}

/// The numbers in a `usage` that depend on the cache hits.
struct Counts<'a> {
    cached: Number<'a>,
    /// Messages' `input_tokens`, which leaves the cached tokens out.
    uncached: Option<Number<'a>>,
}

struct Number<'a> {
    value: u64,
    raw: &'a RawValue,
}

/// A whole answer, or an event. Responses and Messages wrap the answer in their events.
#[derive(Deserialize)]
struct Document<'a> {
    #[serde(borrow)]
    usage: Option<Usage<'a>>,
    #[serde(borrow, alias = "message")]
    response: Option<Wrapped<'a>>,
}

#[derive(Deserialize)]
struct Wrapped<'a> {
    #[serde(borrow)]
    usage: Option<Usage<'a>>,
}

#[derive(Deserialize)]
struct Usage<'a> {
    #[serde(borrow, alias = "input_tokens_details")]
    prompt_tokens_details: Option<Details<'a>>,
    cache_read_input_tokens: Option<&'a RawValue>,
    input_tokens: Option<&'a RawValue>,
}

#[derive(Deserialize)]
struct Details<'a> {
    #[serde(borrow)]
    cached_tokens: Option<&'a RawValue>,
}

impl<'a> Counts<'a> {
    fn find(json: &'a [u8]) -> Option<Self> {
        NAME.find(json)?;
        let document: Document<'_> = serde_json::from_slice(json).ok()?;
        let usage = document.usage.or_else(|| document.response?.usage)?;
        let number = |raw: &'a RawValue| {
            let value = raw.get().parse().ok()?;
            Some(Number { value, raw })
        };
        let (cached, uncached) = match usage.prompt_tokens_details {
            Some(details) => (details.cached_tokens, None),
            None => (usage.cache_read_input_tokens, usage.input_tokens),
        };
        Some(Self {
            cached: number(cached?)?,
            uncached: uncached.and_then(number),
        })
    }

    /// Copies `json` with `hits` as its count.
    fn write(self, json: &[u8], hits: u64, out: &mut Vec<u8>) {
        let mut edits = Edits::of(json);
        edits.replace(Some(self.cached.raw), hits.to_string());
        if let Some(uncached) = self.uncached {
            let total = uncached.value.saturating_add(self.cached.value);
            edits.replace(Some(uncached.raw), total.saturating_sub(hits).to_string());
        }
        edits.write(out);
    }
}

#[cfg(test)]
mod tests {
    use std::task::Waker;

    use super::*;

    #[test]
    fn only_the_count_in_usage_changes() {
        // `@` is the count, and `#` is the rest of Messages' 300 prompt tokens.
        for event in [
            r#"data: {"a":0.70,"usage":{"prompt_tokens_details":{ "cached_tokens": @ }}}"#,
            r#"data:{"response":{"metadata":{"cached_tokens":7},"usage":{"input_tokens":300,"input_tokens_details":{"cached_tokens":@}}}}"#,
            r#"data: {"usage":{"input_tokens":#,"cache_read_input_tokens":@}}"#,
            r#"data: {"message":{"usage":{"cache_read_input_tokens":@,"input_tokens":#}}}"#,
            r#"data: {"content":[{"input":{"usage":{"cache_read_input_tokens":7}}}]}"#,
            r#"data: {"text":"cache","usage":{"prompt_tokens_details":{"cached_tokens":null}}}"#,
            r#"data: {"usage":{"prompt_tokens_details":{"cached_tokens":7"#,
        ] {
            let stream = |cached: u64| {
                let event = event.replace('@', &cached.to_string());
                let event = event.replace('#', &(300 - cached).to_string());
                format!(": \"cache\n\nevent: x\r\n{event}\r\n\r\ndata: [DONE]\n\n")
            };
            let (mut events, cx) = (stream(7).into(), &mut Context::from_waker(Waker::noop()));
            let polled = PrefillHits::Known(256).poll_correct_events(cx, &mut events);
            assert!(polled.is_ready());
            assert_eq!(events, stream(256));
        }
    }
}
