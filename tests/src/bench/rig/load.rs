//! The load client.

use std::{
    io,
    net::SocketAddr,
    sync::Arc,
    time::{Duration, Instant},
};

use bytes::Bytes;
use futures_util::future::join_all;
use serde_json::{Value, json};
use tokio::net::TcpStream;
use tokio_rustls::TlsConnector;
use tokio_util::task::AbortOnDropHandle;

use crate::harness::{Client, Identity};

/// Streamed completions or chats whose prompts differ only in a number at their start.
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
    pub is_chat: bool,
    pub transport: Transport,
}

#[derive(Clone)]
pub enum Transport {
    Http1,
    /// The load's connections become streams, which share this many connections.
    Http2(usize),
    Tls(Arc<Identity>),
}

/// Every request shows this, whether or not its proxy has tenants.
pub const KEY: &str = "bench-key";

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
            is_chat: false,
            transport: Transport::Http1,
        }
    }

    /// A coding agent's turn: 20 tools, and 400 messages in about 300 KiB.
    pub fn agent(connections: usize, requests_each: usize) -> Self {
        let text =
            |bytes| text_prompt(bytes).as_str().unwrap_or_default()[SERIAL.len()..].to_owned();
        let tool = |number| {
            let schema = json!({"type": "object", "properties": {"path": {"type": "string"}}, "required": ["path"]});
            json!({"type": "function", "function": {"name": format!("tool_{number}"), "description": text(800), "parameters": schema}})
        };
        let message = |number: usize| {
            let (id, function) = (
                format!("call_{}", number / 2),
                json!({"name": "tool_1", "arguments": r#"{"path": "src/main.rs"}"#}),
            );
            match number {
                0 => json!({"role": "system", "content": text_prompt(12 << 10)}),
                1 => json!({"role": "user", "content": text(200)}),
                _ if number.is_multiple_of(2) => {
                    json!({"role": "assistant", "content": text(100), "tool_calls": [{"id": id, "type": "function", "function": function}]})
                }
                _ => json!({"role": "tool", "tool_call_id": id, "content": text(900)}),
            }
        };
        let (tools, messages): (Value, Value) =
            ((0..20).map(tool).collect(), (0..400).map(message).collect());
        let body = json!({"model": "sim", "tools": tools, "messages": messages, "max_tokens": 1, "stream": true});
        Self {
            body: body.to_string().into(),
            is_chat: true,
            ..Self::new(Value::Null, 1, connections, requests_each)
        }
    }

    pub fn over(self, transport: Transport) -> Self {
        Self { transport, ..self }
    }

    async fn connect(&self, address: SocketAddr) -> io::Result<Client> {
        let Transport::Tls(identity) = &self.transport else {
            return Client::connect(address).await;
        };
        let stream = TcpStream::connect(address).await?;
        stream.set_nodelay(true)?;
        Client::over(
            TlsConnector::from(identity.client.clone())
                .connect(address.ip().into(), stream)
                .await?,
        )
        .await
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
        let mut shared = Vec::new();
        if let Transport::Http2(count) = self.transport {
            for _ in 0..count {
                shared.push(
                    Client::connect_http2(address, 1 << 20)
                        .await
                        .map_err(|error| error.to_string())?,
                );
            }
        }
        let tasks = (0..self.connections).map(|index| {
            let client = shared.iter().cycle().nth(index).and_then(Client::share);
            AbortOnDropHandle::new(tokio::spawn(
                self.clone().connection(address, index, client),
            ))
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

    async fn connection(
        self,
        address: SocketAddr,
        index: usize,
        mut client: Option<Client>,
    ) -> anyhow::Result<Vec<f64>> {
        tokio::time::sleep(self.stagger * index as u32).await;
        let mut first_tokens = Vec::new();
        let prefill = self.prefill.map(|address| address.to_string());
        let named = prefill
            .as_deref()
            .map(|named| ("x-prefiller-host-port", named));
        let headers: Vec<_> = named.into_iter().chain([("x-api-key", KEY)]).collect();
        let line = if self.is_chat {
            "POST /v1/chat/completions"
        } else {
            "POST /v1/completions"
        };
        for turn in 0..self.requests_each {
            if turn > 0 && !self.pause.is_zero() {
                tokio::time::sleep(self.pause).await;
            }
            let (body, sent) = (self.fresh_body(), Instant::now());
            let client = match &mut client {
                Some(client) => client,
                None => client.insert(self.connect(address).await?),
            };
            let mut reply = client.send(line, &headers, body).await?;
            anyhow::ensure!(reply.status == 200, "status {}", reply.status);
            let (mut newlines, mut first_token) = (0, None);
            while let Some(chunk) = reply.chunk().await? {
                first_token.get_or_insert_with(|| sent.elapsed().as_secs_f64() * 1e6);
                newlines += memchr::memchr_iter(b'\n', &chunk).count();
            }
            // Each token is an event of two lines, and so are the last word and a chat's role.
            anyhow::ensure!(
                newlines == 2 * (self.tokens + 1 + usize::from(self.is_chat)),
                "tokens are missing"
            );
            first_tokens.extend(first_token);
        }
        Ok(first_tokens)
    }
}
