//! Picks the few lines that we use out of a worker's `/metrics`, as they arrive.
//!
//! Nearly all lines are histograms. Keeping them would cost a large fleet half a megabyte a worker.

use std::{borrow::Cow, sync::Arc};

use hyper::http::uri::PathAndQuery;

use crate::{engine::Prober, fleet::Worker};

const WANTED: [&[u8]; 7] = [
    b"vllm:num_requests_",
    b"vllm:kv_cache_usage",
    b"vllm:cache_config",
    b"vllm:prompt_tokens_total",
    b"vllm:generation_tokens_total",
    b"vllm:engine_sleep",
    b"process_start_time_seconds",
];

#[derive(Default)]
pub(super) struct Excerpt {
    /// The wanted lines, and then the start of a line whose end is yet to come.
    bytes: Vec<u8>,
    whole_lines: usize,
    pub bytes_read: usize,
}

fn is_wanted(line: &[u8]) -> bool {
    WANTED.iter().any(|name| line.starts_with(name))
}

impl Excerpt {
    /// It is empty if the worker has no metrics, and `None` if asking again might get an answer.
    pub async fn fetch(prober: &Prober, worker: &Arc<Worker>) -> Option<Self> {
        let (mut excerpt, target) = (Self::default(), PathAndQuery::from_static("/metrics"));
        let upstream = &prober.upstream;
        let take = |piece: &[u8]| excerpt.push(piece);
        match upstream
            .get_in_pieces(worker, &target, &prober.checks(), take)
            .await
        {
            Ok(()) => Some(excerpt),
            Err(error) => error.fault.is_final_answer().then(Self::default),
        }
    }

    fn push(&mut self, piece: &[u8]) {
        self.bytes_read += piece.len();
        let mut start = 0;
        for end in memchr::memchr_iter(b'\n', piece) {
            let line = &piece[start..=end];
            start = end + 1;
            if self.bytes.len() > self.whole_lines || is_wanted(line) {
                self.bytes.extend_from_slice(line);
                if is_wanted(&self.bytes[self.whole_lines..]) {
                    self.whole_lines = self.bytes.len();
                }
                self.bytes.truncate(self.whole_lines);
            }
        }
        self.bytes.extend_from_slice(&piece[start..]);
    }

    pub fn text(&self) -> Cow<'_, str> {
        String::from_utf8_lossy(&self.bytes)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_same_lines_are_kept_however_the_text_is_split() {
        let text = "# HELP vllm:num_requests_running\n\
            vllm:num_requests_running{engine=\"0\"} 5.0\n\
            vllm:e2e_request_latency_seconds_bucket{le=\"1.0\"} 0.0\n\n\
            process_start_time_seconds 1.7e+09\n\
            vllm:kv_cache_usage_perc 0.5";
        let kept = "vllm:num_requests_running{engine=\"0\"} 5.0\n\
            process_start_time_seconds 1.7e+09\n\
            vllm:kv_cache_usage_perc 0.5";
        for size in 1..=text.len() {
            let mut excerpt = Excerpt::default();
            for piece in text.as_bytes().chunks(size) {
                excerpt.push(piece);
            }
            assert_eq!((&*excerpt.text(), excerpt.bytes_read), (kept, text.len()));
        }
    }
}
