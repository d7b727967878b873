//! The load client.

use std::{
    net::SocketAddr,
    time::{Duration, Instant},
};

use bytes::Bytes;
use futures_util::future::join_all;
use serde_json::{Value, json};
use tokio_util::task::AbortOnDropHandle;

use crate::harness::Client;

/// Streamed completions whose prompts differ only in a number at their start.
#[derive(Clone)]
pub struct Load {
    pub connections: usize,
    pub requests_each: usize,
    pub tokens: usize,
    /// Connections start this far apart.
    pub stagger: Duration,
    /// Each connection waits this long between its requests.
    pub pause: Duration,
    pub body: Bytes,
    /// The prefill worker that each request names to a sidecar.
    pub prefill: Option<SocketAddr>,
}

/// Stands where each request has its own number.
const SERIAL: &str = "99999999";

/// Prose with the quotes, line breaks and backslashes that code and dialogue bring.
pub fn text_prompt(bytes: usize) -> Value {
    let line = "She said \"the cache is warm\", and wrote C:\\models\\kv to the log.\n\tThen the batch ran again. ";
    let encoded = Value::from(line).to_string().len() - 2;
    (SERIAL.to_owned() + &line.repeat(bytes.div_ceil(encoded))).into()
}

pub fn id_prompt(ids: usize) -> Value {
    let mut rng = fastrand::Rng::with_seed(1);
    SERIAL
        .parse::<u32>()
        .into_iter()
        .chain((1..ids).map(|_| rng.u32(..128_000)))
        .collect()
}

impl Load {
    pub fn new(prompt: Value, tokens: usize, connections: usize, requests_each: usize) -> Self {
        let body = json!({"model": "sim", "prompt": prompt, "max_tokens": tokens, "stream": true});
        Self {
            connections,
            requests_each,
            tokens,
            stagger: Duration::ZERO,
            pause: Duration::ZERO,
            body: body.to_string().into(),
            prefill: None,
        }
    }

    pub fn staggered(self, micros: u64) -> Self {
        Self {
            stagger: Duration::from_micros(micros),
            ..self
        }
    }

    pub fn requests(&self) -> usize {
        self.connections * self.requests_each
    }

    /// Returns each request's time to its first token, in microseconds. A connection's first
    /// includes connecting. It fails unless every request gets every token.
    pub async fn run(&self, address: SocketAddr) -> Result<Vec<f64>, String> {
        let tasks = (0..self.connections).map(|index| {
            AbortOnDropHandle::new(tokio::spawn(self.clone().connection(address, index)))
        });
        let results = join_all(tasks)
            .await
            .into_iter()
            .map(|task| task.expect("no task panics"));
        Ok(results
            .collect::<Result<Vec<_>, _>>()
            .map_err(|error| error.to_string())?
            .concat())
    }

    fn fresh_body(&self) -> Vec<u8> {
        let mut body = self.body.to_vec();
        let at =
            memchr::memmem::find(&body, SERIAL.as_bytes()).expect("the prompt has a place for it");
        body[at..][..SERIAL.len()].copy_from_slice(
            fastrand::u32(10_000_000..100_000_000)
                .to_string()
                .as_bytes(),
        );
        body
    }

    async fn connection(self, address: SocketAddr, index: usize) -> anyhow::Result<Vec<f64>> {
        tokio::time::sleep(self.stagger * index as u32).await;
        let (mut client, mut first_tokens) = (None, Vec::new());
        let prefill = self.prefill.map(|address| address.to_string());
        let header = prefill
            .as_deref()
            .map(|named| ("x-prefiller-host-port", named));
        for turn in 0..self.requests_each {
            if turn > 0 && !self.pause.is_zero() {
                tokio::time::sleep(self.pause).await;
            }
            let (body, sent) = (self.fresh_body(), Instant::now());
            let client = match &mut client {
                Some(client) => client,
                None => client.insert(Client::connect(address).await?),
            };
            let mut reply = client
                .send("POST /v1/completions", header.as_slice(), body)
                .await?;
            anyhow::ensure!(reply.status == 200, "status {}", reply.status);
            let (mut newlines, mut first_token) = (0, None);
            while let Some(chunk) = reply.chunk().await? {
                first_token.get_or_insert_with(|| sent.elapsed().as_secs_f64() * 1e6);
                newlines += memchr::memchr_iter(b'\n', &chunk).count();
            }
            // Each token is an event of two lines, and so is the last word.
            anyhow::ensure!(newlines == 2 * (self.tokens + 1), "tokens are missing");
            first_tokens.extend(first_token);
        }
        Ok(first_tokens)
    }
}
