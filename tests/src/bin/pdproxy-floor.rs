//! A bare relay of two legs, as the floor for what a request costs. It makes a proxy's reads and
//! writes, with no HTTP library, policy, metrics or deadline.
//!
//! It understands only the benchmark's client and simulated workers, and drops a client that it
//! cannot write to at once.

use std::{
    io::{self, ErrorKind::WouldBlock, IoSlice, Read, Write},
    mem::take,
    net::SocketAddr,
};

use clap::Parser;
use memchr::memmem::find;
use mio::{Events, Interest, Poll, Token, event::Event, net::TcpStream};
use pdproxy_testkit::bench::bare::{self, LISTENER};
use slab::Slab;

const PREFILL: usize = 0;
const DECODE: usize = 1;
/// Of a member that comes twice, the worker takes the last.
const ONE_TOKEN: &str = r#","stream":false,"max_tokens":1,"min_tokens":1"#;
const PARAMS: &str = r#""kv_transfer_params":"#;
const LAST_CHUNK: &[u8] = b"\r\n0\r\n\r\n";

#[derive(Parser)]
struct Options {
    listen: SocketAddr,
    #[arg(num_args = 2, required = true, value_names = ["PREFILL", "DECODE"])]
    workers: Vec<SocketAddr>,
    /// What comes before the 32 digits of a request's id
    #[arg(long, default_value = "")]
    id_prefix: String,
    /// Prefill's params as JSON, in which `{id}` stands for those digits
    #[arg(long)]
    params: String,
}

/// Keeps its length when it is reused, so that it is neither zeroed nor faulted in again.
#[derive(Default)]
struct Buffer {
    room: Vec<u8>,
    filled: usize,
}

impl Buffer {
    /// Reads all that has come. Fails if the peer has closed.
    fn fill(&mut self, from: &mut TcpStream) -> io::Result<()> {
        loop {
            if self.filled == self.room.len() {
                self.room.resize((2 * self.filled).max(8 << 10), 0);
            }
            match from.read(&mut self.room[self.filled..]) {
                Ok(0) => return Err(io::ErrorKind::UnexpectedEof.into()),
                Err(error) if error.kind() == WouldBlock => return Ok(()),
                length => self.filled += length?,
            }
            if self.filled < self.room.len() {
                return Ok(());
            }
        }
    }

    fn bytes(&self) -> &[u8] {
        &self.room[..self.filled]
    }

    /// The body of the message, once all of it is here.
    fn body(&self) -> Option<&[u8]> {
        let (head, body) = self.bytes().split_at(find(self.bytes(), b"\r\n\r\n")? + 4);
        let length = between(head, "content-length: ", b'\r')?;
        body.get(..str::from_utf8(length).ok()?.parse().ok()?)
    }
}

fn between<'a>(text: &'a [u8], start: &str, end: u8) -> Option<&'a [u8]> {
    let rest = &text[find(text, start.as_bytes())? + start.len()..];
    Some(&rest[..memchr::memchr(end, rest)?])
}

struct Connection {
    stream: TcpStream,
    token: usize,
}

struct Leg {
    worker: usize,
    connection: Connection,
    head: String,
    /// Takes the place of the body's closing brace.
    tail: String,
    sent: usize,
}

impl Leg {
    fn send(&mut self, request: &Buffer) -> io::Result<()> {
        let Some((_, members)) = request.body().and_then(<[u8]>::split_last) else {
            return Ok(());
        };
        let mut parts = [self.head.as_bytes(), members, self.tail.as_bytes()].map(IoSlice::new);
        let mut unsent = &mut parts[..];
        IoSlice::advance_slices(&mut unsent, self.sent);
        if !unsent.is_empty() {
            self.sent += bare::unless_full(self.connection.stream.write_vectored(unsent))?;
        }
        Ok(())
    }
}

struct Client {
    connection: Connection,
    id: String,
    request: Buffer,
    /// Prefill's answer, or the start of decode's.
    held: Vec<u8>,
    has_output: bool,
    leg: Option<Leg>,
}

struct Floor {
    options: Options,
    poll: Poll,
    /// For each socket's token, the client that uses it. A run is short, so no token is used twice.
    users: Vec<Option<usize>>,
    idle: [Vec<Connection>; 2],
    spare: Vec<Buffer>,
    input: Buffer,
}

impl Floor {
    fn register(&mut self, mut stream: TcpStream, user: Option<usize>) -> io::Result<Connection> {
        let token = self.users.len();
        self.users.push(user);
        let both = Interest::READABLE | Interest::WRITABLE;
        (self.poll.registry()).register(&mut stream, Token(token), both)?;
        Ok(Connection { stream, token })
    }

    fn open_leg(&mut self, client: &mut Client, worker: usize, tail: String) -> io::Result<()> {
        let user = self.users[client.connection.token];
        let connection = match self.idle[worker].pop() {
            Some(connection) => connection,
            None => self.register(bare::connect(self.options.workers[worker])?, user)?,
        };
        self.users[connection.token] = user;
        let head = format!(
            "POST {} HTTP/1.1\r\nhost: worker\r\ncontent-type: application/json\r\n\
             x-request-id: {}{}\r\ncontent-length: {}\r\n\r\n",
            String::from_utf8_lossy(between(client.request.bytes(), " ", b' ').unwrap_or_default()),
            self.options.id_prefix,
            client.id,
            client.request.body().map_or(0, <[u8]>::len) + tail.len() - 1
        );
        let leg = client.leg.insert(Leg {
            worker,
            connection,
            head,
            tail,
            sent: 0,
        });
        leg.send(&client.request)
    }

    fn end_leg(&mut self, client: &mut Client) {
        if let Some(leg) = client.leg.take() {
            self.users[leg.connection.token] = None;
            self.idle[leg.worker].push(leg.connection);
        }
    }

    fn read_request(&mut self, client: &mut Client) -> io::Result<()> {
        if client.request.room.is_empty() {
            client.request = self.spare.pop().unwrap_or_default();
        }
        client.request.fill(&mut client.connection.stream)?;
        if client.request.body().is_none() {
            return Ok(());
        }
        client.id = format!("{:032x}", fastrand::u128(..));
        client.has_output = false;
        let params = self.options.params.replace("{id}", &client.id);
        self.open_leg(client, PREFILL, format!("{ONE_TOKEN},{PARAMS}{params}}}"))
    }

    fn advance_leg(&mut self, client: &mut Client, event: &Event) -> io::Result<()> {
        let Some(leg) = &mut client.leg else {
            return Ok(());
        };
        if !event.is_readable() {
            return leg.send(&client.request);
        }
        let input = &mut self.input;
        let held = take(&mut client.held);
        input.room[..held.len()].copy_from_slice(&held);
        input.filled = held.len();
        input.fill(&mut leg.connection.stream)?;
        if leg.worker == DECODE {
            return self.relay(client);
        }
        let Some(answer) = input.body() else {
            client.held = input.bytes().to_vec();
            return Ok(());
        };
        let params = between(answer, PARAMS, b'}').ok_or(io::ErrorKind::InvalidData)?;
        let tail = format!(",{PARAMS}{}}}}}", String::from_utf8_lossy(params));
        self.end_leg(client);
        self.open_leg(client, DECODE, tail)
    }

    /// The head leaves together with the first token, as a proxy's does.
    fn relay(&mut self, client: &mut Client) -> io::Result<()> {
        let bytes = self.input.bytes();
        if !client.has_output {
            if find(bytes, b"data: ").is_none() {
                client.held = bytes.to_vec();
                return Ok(());
            }
            client.has_output = true;
            client.request.filled = 0;
            self.spare.push(take(&mut client.request));
        }
        client.connection.stream.write_all(bytes)?;
        if bytes.ends_with(LAST_CHUNK) || bytes == &LAST_CHUNK[2..] {
            self.end_leg(client);
        }
        Ok(())
    }

    fn handle(&mut self, clients: &mut Slab<Client>, event: &Event) {
        let token = event.token().0;
        let Some(&Some(user)) = self.users.get(token) else {
            if event.is_read_closed() {
                for idle in &mut self.idle {
                    idle.retain(|connection| connection.token != token);
                }
            }
            return;
        };
        let client = &mut clients[user];
        let result = match token == client.connection.token {
            true if event.is_readable() => self.read_request(client),
            true => Ok(()),
            false => self.advance_leg(client, event),
        };
        if result.is_err() {
            let client = clients.remove(user);
            self.users[client.connection.token] = None;
            if let Some(leg) = client.leg {
                self.users[leg.connection.token] = None;
            }
        }
    }
}

fn main() -> io::Result<()> {
    let options = Options::parse();
    let (poll, listener) = bare::listen(options.listen)?;
    let mut floor = Floor {
        options,
        poll,
        users: Vec::new(),
        idle: Default::default(),
        spare: Vec::new(),
        input: Buffer {
            room: vec![0; 256 << 10],
            filled: 0,
        },
    };
    let (mut clients, mut events) = (Slab::new(), Events::with_capacity(1024));
    loop {
        floor.poll.poll(&mut events, None)?;
        for event in &events {
            floor.handle(&mut clients, event);
        }
        while events.iter().any(|event| event.token() == LISTENER)
            && let Ok((stream, _)) = listener.accept()
        {
            let connection = floor.register(stream, Some(clients.vacant_key()))?;
            clients.insert(Client {
                connection,
                id: String::new(),
                request: Buffer::default(),
                held: Vec::new(),
                has_output: false,
                leg: None,
            });
        }
    }
}
