//! Publishes one rank's KV events on a PUB socket, and replays recent ones on a ROUTER socket.

use std::{
    cell::{Cell, LazyCell, RefCell},
    collections::VecDeque,
    io,
    rc::Rc,
    sync::Arc,
    time::{SystemTime, UNIX_EPOCH},
};

use bytes::Bytes;
use serde_json::{Value, json};
use tokio::{
    io::AsyncWriteExt,
    net::{TcpListener, TcpStream},
    sync::{Notify, mpsc},
    task::spawn_local,
    time::{Instant, sleep_until},
};

use crate::sim::{
    Fault, Shared, SimConfig, bind,
    kv_events::Event,
    zmtp::{self, Zmtp},
};

/// A subscriber that is this many messages behind misses the next ones, as with vLLM's `hwm`.
const HIGH_WATER_MARK: usize = 100_000;
/// A replayed message is the published one after this empty frame.
const DELIMITER: &[u8] = b"\x01\0";

/// A message as it goes on the wire. It is encoded only if somebody is to receive it.
type Message = Rc<LazyCell<Bytes, Box<dyn FnOnce() -> Bytes>>>;

pub(crate) struct KvPublisher {
    /// This rank's entry in `/kv_event_sources`.
    pub source: Value,
    rank: u16,
    shared: Arc<Shared>,
    /// Steps that the engine has yet to reach, in the order in which they changed the cache.
    scheduled: RefCell<VecDeque<(Instant, Vec<Event>)>>,
    step_scheduled: Notify,
    was_cleared: Cell<bool>,
    next_number: Cell<u64>,
    subscribers: RefCell<Vec<mpsc::Sender<Bytes>>>,
    recent: RefCell<VecDeque<(u64, Message)>>,
    replay_steps: usize,
}

impl KvPublisher {
    pub fn start(config: &SimConfig, shared: Arc<Shared>, rank: u16) -> io::Result<Rc<Self>> {
        let listen = |base: u16| {
            let port = if base == 0 { 0 } else { base + rank };
            let listener = bind((config.host, port).into())?;
            // vLLM repeats a wildcard, unless it had to choose the port.
            let endpoint = match port {
                0 => format!("tcp://{}", listener.local_addr()?),
                _ => format!("tcp://*:{port}"),
            };
            io::Result::Ok((listener, endpoint))
        };
        let (subscriptions, endpoint) = listen(config.kv_events_port)?;
        let replay = (config.kv_replay_steps > 0).then(|| listen(config.kv_replay_port));
        let (replays, replay_endpoint) = replay.transpose()?.unzip();
        let publisher = Rc::new(Self {
            source: json!({
                "enable_kv_cache_events": true, "publisher": "zmq", "endpoint": endpoint,
                "replay_endpoint": replay_endpoint, "buffer_steps": config.kv_replay_steps,
                "hwm": HIGH_WATER_MARK, "max_queue_size": 100_000, "topic": "",
            }),
            rank,
            shared,
            scheduled: RefCell::default(),
            step_scheduled: Notify::new(),
            was_cleared: Cell::new(false),
            next_number: Cell::new(0),
            subscribers: RefCell::default(),
            recent: RefCell::default(),
            replay_steps: config.kv_replay_steps,
        });
        spawn_local(publisher.clone().publish_when_due());
        spawn_local(accept(
            subscriptions,
            publisher.clone(),
            Self::serve_subscriber,
        ));
        if let Some(replays) = replays {
            spawn_local(accept(replays, publisher.clone(), Self::serve_replays));
        }
        Ok(publisher)
    }

    /// An idle engine takes no step, so vLLM reports a reset only with its next request.
    pub fn note_cleared(&self) {
        self.was_cleared.set(true);
    }

    pub fn schedule(&self, due: Instant, mut events: Vec<Event>) {
        if self.was_cleared.take() {
            events.insert(0, Event::AllBlocksCleared);
        }
        if !events.is_empty() {
            self.scheduled.borrow_mut().push_back((due, events));
            self.step_scheduled.notify_one();
        }
    }

    async fn publish_when_due(self: Rc<Self>) {
        loop {
            let next = self.scheduled.borrow_mut().pop_front();
            let Some((due, events)) = next else {
                self.step_scheduled.notified().await;
                continue;
            };
            if due > Instant::now() {
                sleep_until(due).await;
            }
            self.publish(events);
        }
    }

    fn publish(&self, events: Vec<Event>) {
        let number = self.next_number.replace(self.next_number.get() + 1);
        let now = SystemTime::now().duration_since(UNIX_EPOCH);
        let batch = (now.unwrap_or_default().as_secs_f64(), events, self.rank);
        let message: Message = Rc::new(LazyCell::new(Box::new(move || {
            let payload = rmp_serde::to_vec_named(&batch).expect("events fit msgpack");
            zmtp::message(&[b"", &number.to_be_bytes(), &payload]).into()
        })));
        let mut subscribers = self.subscribers.borrow_mut();
        subscribers.retain(|subscriber| !subscriber.is_closed());
        if !self.shared.faults.lock().unwrap().has(Fault::DropEvents) {
            for subscriber in subscribers.iter() {
                let _ = subscriber.try_send(Bytes::clone(&message));
            }
        }
        let mut recent = self.recent.borrow_mut();
        recent.push_back((number, message));
        if recent.len() > self.replay_steps {
            recent.pop_front();
        }
        self.shared.observed.kv_messages.add(1);
    }

    async fn serve_subscriber(self: Rc<Self>, stream: TcpStream) -> io::Result<()> {
        let (mut reader, mut writer) = Zmtp::shake_hands(stream, "PUB").await?.split();
        let (outbox, mut queued) = mpsc::channel(HIGH_WATER_MARK);
        let read = async {
            let mut subscription = None;
            loop {
                let frame = zmtp::read_frame(&mut reader).await?.payload;
                // ZMTP 3.0 subscribes with a message, and 3.1 with a command. The topic is empty.
                if matches!(&frame[..], b"\x01" | b"\x09SUBSCRIBE") && subscription.is_none() {
                    self.subscribers.borrow_mut().push(outbox.clone());
                    subscription = Some(Subscription::count(&self.shared));
                } else if let Some(pong) = zmtp::pong(&frame) {
                    let _ = outbox.try_send(pong.into());
                }
            }
        };
        let write = async {
            while let Some(bytes) = queued.recv().await {
                writer.write_all(&bytes).await?;
            }
            Ok(())
        };
        tokio::select! {
            result = read => result,
            result = write => result,
        }
    }

    async fn serve_replays(self: Rc<Self>, stream: TcpStream) -> io::Result<()> {
        let mut socket = Zmtp::shake_hands(stream, "ROUTER").await?;
        loop {
            // vLLM ignores a request that has any other number of frames.
            let [_, first] = &socket.receive_message().await?[..] else {
                continue;
            };
            let first = first
                .iter()
                .fold(0, |sum, &byte| sum << 8 | u64::from(byte));
            let mut wanted = self.recent.borrow().clone();
            wanted.retain(|&(number, _)| number >= first);
            for (_, message) in wanted {
                socket.send_raw(&[DELIMITER, &message[..]].concat()).await?;
            }
            let end = zmtp::message(&[b"", b"", &[0xff; 8], b""]);
            socket.send_raw(&end).await?;
            self.shared.observed.kv_replays.add(1);
        }
    }
}

async fn accept<F: Future + 'static>(
    listener: TcpListener,
    publisher: Rc<KvPublisher>,
    serve: fn(Rc<KvPublisher>, TcpStream) -> F,
) {
    while let Ok((stream, _)) = listener.accept().await {
        spawn_local(serve(publisher.clone(), stream));
    }
}

/// Counts a subscriber for as long as it is connected.
struct Subscription<'a>(&'a Shared);

impl<'a> Subscription<'a> {
    fn count(shared: &'a Shared) -> Self {
        shared.observed.kv_subscribers.add(1);
        Self(shared)
    }
}

impl Drop for Subscription<'_> {
    fn drop(&mut self) {
        self.0.observed.kv_subscribers.subtract(1);
    }
}
