//! Replaces a proxy again and again under load, and counts what clients lose.

use std::{cell::Cell, io, net::SocketAddr, time::Duration};

use futures_util::{StreamExt, future::join_all, stream};
use tokio::time::{Instant, sleep, sleep_until};

use crate::{
    harness::{Client, Ending, Generated, Ports, Proxy, eventually, request_body},
    sim::Api,
};

/// With these, a stream of 40 tokens lasts two seconds.
pub const DECODE_FLAGS: &str = "--step-ms 50";
const STREAMS: u64 = 200;
const NEW_CONNECTIONS_APART: Duration = Duration::from_millis(1);
/// If this many new connections are waiting, the machine is too slow for the rate, and it drops.
const MAX_NEW_AT_ONCE: usize = 256;

#[derive(Debug, Default)]
pub struct Tally {
    pub served: Cell<u64>,
    pub connections: Cell<u64>,
    pub refused: Cell<u64>,
    pub reset: Cell<u64>,
    pub cut: Cell<u64>,
    /// Answers other than 200.
    pub errors: Cell<u64>,
    over: Cell<bool>,
}

impl Tally {
    pub fn lost(&self) -> [u64; 4] {
        [&self.refused, &self.reset, &self.cut, &self.errors].map(Cell::get)
    }

    /// Waits for about half a second of load.
    pub async fn more_served(&self) {
        let enough = self.served.get() + 500;
        eventually("more requests are served", async || {
            self.served.get() >= enough
        })
        .await;
    }

    /// Runs the load for as long as `changes` takes.
    pub async fn during(&self, address: SocketAddr, changes: impl Future<Output = ()>) {
        let streams = join_all((0..STREAMS).map(|index| self.keep_streaming(address, index)));
        let start = Instant::now();
        let turns = stream::iter(0..).take_while(|_| std::future::ready(!self.over.get()));
        let paced = turns.then(|turn| sleep_until(start + NEW_CONNECTIONS_APART * turn));
        let newcomers = paced.for_each_concurrent(MAX_NEW_AT_ONCE, async |()| {
            drop(self.request(address, None, 1).await)
        });
        let changes = async {
            changes.await;
            self.over.set(true);
        };
        tokio::join!(streams, newcomers, changes);
    }

    /// A keep-alive client, which reconnects only when it is told to.
    async fn keep_streaming(&self, address: SocketAddr, index: u64) {
        let (mut connection, mut tokens) = (None, 1 + index % 40);
        while !self.over.get() {
            connection = self.request(address, connection, tokens).await;
            tokens = 40;
            if connection.is_none() {
                sleep(Duration::from_millis(10)).await;
            }
        }
    }

    /// Returns the connection if it may be used again.
    async fn request(
        &self,
        address: SocketAddr,
        connection: Option<Client>,
        tokens: u64,
    ) -> Option<Client> {
        let count = |counter: &Cell<u64>| counter.update(|count| count + 1);
        let connected = match connection {
            Some(client) => Ok(client),
            None => Client::connect(address)
                .await
                .inspect(|_| count(&self.connections)),
        };
        let is_refusal = |error: &io::Error| error.kind() == io::ErrorKind::ConnectionRefused;
        let mut client = connected
            .map_err(|error| {
                count(if is_refusal(&error) {
                    &self.refused
                } else {
                    &self.reset
                })
            })
            .ok()?;
        let body = request_body(Api::Completions, "hello", tokens, true).to_string();
        let mut reply = client
            .send("POST /v1/completions", &[], body)
            .await
            .map_err(|_| count(&self.reset))
            .ok()?;
        let text = reply.try_text().await.map_err(|_| count(&self.cut)).ok()?;
        count(match reply.status {
            200 if Generated::parse(&text, true).ending == Ending::Finished => &self.served,
            200 => &self.cut,
            status => {
                eprintln!("a request got {status}: {text}");
                &self.errors
            }
        });
        (reply.status == 200 && reply.header("connection") != Some("close")).then_some(client)
    }
}

/// Starts each successor while its predecessors still drain, with another number of shards.
/// `start` is given the further flags. Panics unless every predecessor exits 0.
pub async fn take_over(
    times: usize,
    current: &mut Proxy,
    start: impl Fn(Ports, &str) -> Proxy,
) -> Tally {
    let tally = Tally::default();
    let address = current.ports.clients;
    let changes = async {
        let mut replaced = Vec::new();
        for turn in 0..times {
            tally.more_served().await;
            let next = start(
                current.ports,
                &format!("--takeover --shards {} --log-level info", turn % 3 + 1),
            );
            next.process.logs("serves on").await;
            replaced.push(std::mem::replace(current, next));
        }
        for mut old in replaced {
            assert_eq!(old.process.exit().await.code(), Some(0));
            if tally.lost() != [0; 4] {
                eprintln!("{}", old.process.log());
            }
        }
    };
    tally.during(address, changes).await;
    tally
}
