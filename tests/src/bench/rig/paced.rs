//! Reads streams whose tokens say when they were due, and finds how late they come.

use std::{
    cell::{Cell, RefCell},
    net::SocketAddr,
    time::Duration,
};

use futures_util::{StreamExt, stream::FuturesUnordered};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpStream,
    time::sleep,
};

use super::load::KEY;
use crate::{
    bench::percentile,
    harness::{Client, eventually},
    sim::paced,
};

pub const STREAMS: usize = 256;

#[derive(Default)]
pub struct Listener {
    /// The one HTTP/2 connection that all streams share, if they have none of their own.
    shared: Option<Client>,
    flowing: Cell<usize>,
    tokens: Cell<usize>,
    /// Of the oldest token in each read, in milliseconds.
    delays: RefCell<Vec<f64>>,
}

pub struct Heard {
    pub tokens_per_second: f64,
    pub p99_delay_ms: f64,
}

impl Listener {
    pub async fn on_one_connection(address: SocketAddr) -> Self {
        let client = Client::connect_http2(address, 1 << 20).await;
        Self {
            shared: Some(client.expect("the proxy speaks HTTP/2")),
            ..Self::default()
        }
    }

    /// Keeps the streams open while `during` runs. `None` if one of them breaks.
    pub async fn listen<T>(
        &self,
        address: SocketAddr,
        during: impl Future<Output = T>,
    ) -> Option<T> {
        let mut streams: FuturesUnordered<_> = (0..STREAMS)
            .map(|index| self.stream(address, index))
            .collect();
        let during = async {
            eventually("all streams flow", async || self.flowing.get() == STREAMS).await;
            during.await
        };
        tokio::select! {
            _ = streams.next() => None,
            result = during => Some(result),
        }
    }

    pub async fn window(&self, length: Duration) -> Heard {
        self.tokens.set(0);
        self.delays.take();
        let began = std::time::Instant::now();
        sleep(length).await;
        let delays = self.delays.take();
        Heard {
            tokens_per_second: self.tokens.get() as f64 / began.elapsed().as_secs_f64(),
            p99_delay_ms: if delays.is_empty() {
                f64::INFINITY
            } else {
                percentile(&delays, 0.99)
            },
        }
    }

    /// On a connection of its own it decodes no HTTP, so that it costs less than any proxy.
    async fn stream(&self, address: SocketAddr, index: usize) -> std::io::Result<()> {
        sleep(Duration::from_millis(index as u64)).await;
        let body = r#"{"model":"sim","prompt":"go","max_tokens":200000,"stream":true}"#;
        let mut is_flowing = false;
        if let Some(mut client) = self.shared.as_ref().and_then(Client::share) {
            let mut reply = client
                .send("POST /v1/completions", &[("x-api-key", KEY)], body)
                .await?;
            while let Some(chunk) = reply.chunk().await? {
                self.note(&chunk, &mut is_flowing);
            }
            return Ok(());
        }

        let head = "POST /v1/completions HTTP/1.1\r\nhost: proxy\r\ncontent-type: application/json";
        let mut stream = TcpStream::connect(address).await?;
        stream
            .write_all(
                format!(
                    "{head}\r\nx-api-key: {KEY}\r\ncontent-length: {}\r\n\r\n{body}",
                    body.len()
                )
                .as_bytes(),
            )
            .await?;
        let mut buffer = Vec::with_capacity(64 << 10);
        while stream.read_buf(&mut buffer).await? > 0 {
            self.note(&buffer, &mut is_flowing);
            buffer.clear();
        }
        Ok(())
    }

    fn note(&self, bytes: &[u8], is_flowing: &mut bool) {
        if let Some(delay) = paced::delay_of_first(bytes) {
            self.delays.borrow_mut().push(delay.as_secs_f64() * 1e3);
            self.flowing
                .update(|count| count + usize::from(!std::mem::replace(is_flowing, true)));
        }
        self.tokens
            .update(|tokens| tokens + memchr::memchr_iter(paced::MARK, bytes).count());
    }
}
