//! The load client.

use std::{net::SocketAddr, time::Duration};

use bytes::Bytes;
use futures_util::future::join_all;
use serde_json::json;

use crate::harness::Client;

/// The same streamed completion, asked for again and again.
#[derive(Clone)]
pub struct Load {
    pub connections: usize,
    pub requests_each: usize,
    pub tokens: usize,
    /// Connections start this far apart.
    pub stagger: Duration,
    pub body: Bytes,
}

/// Prose with the quotes, line breaks and backslashes that code and dialogue bring.
pub fn text_prompt(bytes: usize) -> serde_json::Value {
    let line = "She said \"the cache is warm\", and wrote C:\\models\\kv to the log.\n\tThen the batch ran again. ";
    let encoded = serde_json::Value::from(line).to_string().len() - 2;
    line.repeat(bytes.div_ceil(encoded)).into()
}

impl Load {
    pub fn new(
        prompt: serde_json::Value,
        tokens: usize,
        connections: usize,
        requests_each: usize,
    ) -> Self {
        let body = json!({"model": "sim", "prompt": prompt, "max_tokens": tokens, "stream": true});
        Self {
            connections,
            requests_each,
            tokens,
            stagger: Duration::ZERO,
            body: body.to_string().into(),
        }
    }

    pub fn requests(&self) -> usize {
        self.connections * self.requests_each
    }

    /// Panics unless every request gets every token.
    pub async fn run(&self, address: SocketAddr) {
        let tasks = (0..self.connections)
            .map(|index| tokio::spawn(self.clone().connection(address, index)));
        for result in join_all(tasks).await {
            result.expect("a connection failed");
        }
    }

    async fn connection(self, address: SocketAddr, index: usize) {
        tokio::time::sleep(self.stagger * index as u32).await;
        let mut client = Client::connect(address).await.expect("the proxy accepts");
        for _ in 0..self.requests_each {
            let reply = client
                .send("POST /v1/completions", &[], self.body.clone())
                .await;
            let mut reply = reply.expect("the proxy answers");
            assert!(reply.status == 200, "{}", reply.text().await);
            let mut newlines = 0;
            while let Some(chunk) = reply.chunk().await.expect("the stream is whole") {
                newlines += memchr::memchr_iter(b'\n', &chunk).count();
            }
            // Each token is an event of two lines, and so is the last word.
            assert_eq!(newlines, 2 * (self.tokens + 1), "tokens are missing");
        }
    }
}
