//! What scheduling does for recorded traffic, through the real binary and beside other routers.

use std::{net::SocketAddr, time::Duration};

use anyhow::Result;
use memchr::memmem;
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpStream,
    time::sleep,
};

use super::{
    contenders::{Contender, Prefill},
    routing,
    subject::Subject,
};
use crate::traffic::{self, Outcome, Turn};

/// In the traffic's own time, prefill computes 10,000 tokens a second, and decode takes 25 ms for a token.
const TOKEN_TIME: Duration = Duration::from_micros(100);
const STEP: Duration = Duration::from_millis(25);

/// Returns at the answer's end. It waits as long as the proxy does, unlike the tests' client.
async fn ask(proxy: SocketAddr, turn: &Turn, first_token: &dyn Fn()) -> std::io::Result<bool> {
    let (body, mut stream) = (turn.prompt.body(1), TcpStream::connect(proxy).await?);
    stream.set_nodelay(true)?;
    let session = match turn.prompt.session {
        0 => String::new(),
        number => format!("x-session-id: {number}\r\n"),
    };
    let head = format!(
        "POST /v1/chat/completions HTTP/1.1\r\nhost: proxy\r\nconnection: close\r\n{session}\
         content-type: application/json\r\ncontent-length: {}\r\n\r\n",
        body.len()
    );
    stream.write_all(&[head.as_bytes(), &body].concat()).await?;
    // A role chunk may come first. Each token's text starts with a space.
    let mut answer = Vec::new();
    while memmem::find(&answer, b"\"content\":\" ").is_none() {
        if stream.read_buf(&mut answer).await? == 0 {
            return Ok(false);
        }
    }
    first_token();
    stream.read_to_end(&mut answer).await.map(|_| true)
}

pub async fn report(
    ours: &Subject,
    theirs: &Subject,
    routing: &routing::Options,
    options: &traffic::Options,
    speed: f64,
) -> Result<()> {
    let runs = options.runs(
        routing.trace.as_deref(),
        routing.settings.load.unwrap_or(1.0),
        TOKEN_TIME,
    )?;
    let prefill = Prefill {
        workers: options.prefill_workers.into(),
        cache_tokens: routing.settings.cache_tokens.unwrap_or(1_000_000),
        token_time: TOKEN_TIME.div_f64(speed),
    };
    let usual = [
        Contender::AtOnce,
        Contender::OneEvents,
        Contender::EightHintsEvents,
    ];
    let contenders = if routing.contenders.is_empty() {
        &usual[..]
    } else {
        &routing.contenders
    };
    println!(
        "| Traffic | Contender | {}\n{}|",
        Outcome::HEADINGS,
        "|---".repeat(10)
    );
    for (name, traffic) in runs {
        for contender in contenders {
            let fleet = contender.start(prefill, ours, theirs).await;
            let serve = async |turn: &Turn, first_token: &dyn Fn()| {
                let proxy = fleet.proxies[fastrand::usize(..fleet.proxies.len())]
                    .ports
                    .clients;
                let is_served = ask(proxy, turn, first_token).await.unwrap_or(false);
                // Decode is unlimited, so the client waits out the answer by itself.
                sleep((STEP * turn.output as u32).div_f64(speed)).await;
                is_served
            };
            let count = || {
                let seen = fleet.prefill.iter().map(|sim| sim.observed());
                seen.fold([0; 2], |[cached, computed], seen| {
                    [
                        cached + seen.tokens_cached.get(),
                        computed + seen.tokens_computed.get(),
                    ]
                })
            };
            let outcome = traffic.play((speed, TOKEN_TIME), serve, count).await;
            println!("| {name} | `{}` | {outcome}", contender.name());
        }
    }
    Ok(())
}
