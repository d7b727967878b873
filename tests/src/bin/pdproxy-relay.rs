//! A bare TCP relay, as the floor for what a token costs: one read and one write for whatever arrives.

use std::{
    collections::HashMap,
    io::{self, ErrorKind::WouldBlock, Read, Write},
    net::SocketAddr,
};

use clap::Parser;
use mio::{Events, Interest, Token, net::TcpStream};
use pdproxy_testkit::bench::bare::{self, LISTENER};

#[derive(Parser)]
struct Options {
    listen: SocketAddr,
    worker: SocketAddr,
}

struct End {
    stream: TcpStream,
    /// Read from the other end, and not yet taken by this one.
    unsent: Vec<u8>,
}

/// Fails when either end has closed.
fn pump(from: &mut End, to: &mut End, buffer: &mut [u8], is_closing: bool) -> io::Result<()> {
    if !to.unsent.is_empty() {
        let sent = bare::unless_full(to.stream.write(&to.unsent))?;
        to.unsent.drain(..sent);
    }
    while to.unsent.is_empty() {
        let length = match from.stream.read(buffer) {
            Ok(0) => return Err(io::ErrorKind::UnexpectedEof.into()),
            Err(error) if error.kind() == WouldBlock => break,
            result => result?,
        };
        let sent = bare::unless_full(to.stream.write(&buffer[..length]))?;
        to.unsent.extend(&buffer[sent..length]);
        if length < buffer.len() && !is_closing {
            break;
        }
    }
    Ok(())
}

fn main() -> io::Result<()> {
    let options = Options::parse();
    let (mut poll, listener) = bare::listen(options.listen)?;

    let (mut events, mut buffer) = (Events::with_capacity(1024), vec![0; 256 << 10]);
    let (mut pairs, mut accepted) = (HashMap::<usize, [End; 2]>::new(), 0);
    loop {
        poll.poll(&mut events, None)?;
        for event in &events {
            while event.token() == LISTENER
                && let Ok((client, _)) = listener.accept()
            {
                let mut ends = [client, bare::connect(options.worker)?].map(|stream| End {
                    stream,
                    unsent: Vec::new(),
                });
                for (side, end) in ends.iter_mut().enumerate() {
                    poll.registry().register(
                        &mut end.stream,
                        Token(2 * accepted + side),
                        Interest::READABLE | Interest::WRITABLE,
                    )?;
                }
                pairs.insert(accepted, ends);
                accepted += 1;
            }
            let (pair, side) = (event.token().0 / 2, event.token().0 % 2);
            let Some([client, worker]) = pairs.get_mut(&pair) else {
                continue;
            };
            let (here, there) = if side == 0 {
                (client, worker)
            } else {
                (worker, client)
            };
            let mut result = Ok(());
            if event.is_writable() && !here.unsent.is_empty() {
                result = pump(there, here, &mut buffer, true);
            }
            if event.is_readable() {
                result =
                    result.and_then(|()| pump(here, there, &mut buffer, event.is_read_closed()));
            }
            if result.is_err() {
                pairs.remove(&pair);
            }
        }
    }
}
