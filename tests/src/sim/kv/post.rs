//! Messages between workers' notify ports. They cross real sockets, so a wrong port or rank loses
//! them just as it would in a fleet.

use std::{cell::RefCell, collections::HashMap, net::SocketAddr, rc::Rc, time::Duration};

use serde::{Deserialize, Serialize};
use tokio::{
    net::TcpListener,
    sync::mpsc::{UnboundedReceiver, UnboundedSender, unbounded_channel},
    task::spawn_local,
};

use super::rooms;
use crate::sim::{
    Fault, Mode, Role, consumer, engine::Engine, kv_format::Sender, model::Digest, peer::Peer,
    producer, zmtp::Zmtp,
};

/// `release` and `write_failed` have vLLM's own shape. The rest stands in for RDMA.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct Message {
    pub r#type: String,
    pub transfer_id: String,
    /// Absent in a message from the proxy.
    pub from: Option<(Peer, u16)>,
    /// The sender's `Engine::boot`.
    pub boot: u64,
    /// What the sender was told about the recipient.
    pub to: Option<Peer>,
    /// The engine that the sender expects to find, with NIXL push and Mooncake.
    pub engine: Option<String>,
    pub blocks: Vec<u64>,
    pub kv: Option<Digest>,
    /// Present with `kv`.
    pub sender: Option<Sender>,
    /// Prefill's cache hits, which SGLang sends with the KV.
    pub cached: u64,
}

impl Message {
    pub fn new(kind: &str, transfer_id: &str) -> Self {
        Self {
            r#type: kind.to_owned(),
            transfer_id: transfer_id.to_owned(),
            ..Self::default()
        }
    }
}

/// Takes messages without waiting, so that they can be sent while a request is dropped.
pub(crate) struct Post(UnboundedSender<(SocketAddr, Vec<u8>)>);

impl Post {
    pub fn start() -> Self {
        let (sender, mut outbox) = unbounded_channel::<(SocketAddr, Vec<u8>)>();
        spawn_local(async move {
            let mut routes = HashMap::new();
            while let Some((address, payload)) = outbox.recv().await {
                let route = routes.entry(address).or_insert_with(|| {
                    let (route, queue) = unbounded_channel();
                    spawn_local(deliver(address, queue));
                    route
                });
                let _ = route.send(payload);
            }
        });
        Self(sender)
    }
}

/// Messages to a worker that is not there are lost.
async fn deliver(address: SocketAddr, mut queue: UnboundedReceiver<Vec<u8>>) {
    while let Some(first) = queue.recv().await {
        let Ok(Ok(mut socket)) =
            tokio::time::timeout(Duration::from_secs(5), Zmtp::dealer(address)).await
        else {
            continue;
        };
        let mut next = Some(first);
        while let Some(payload) = next
            && socket.send(&payload).await.is_ok()
        {
            next = tokio::select! {
                biased;
                () = socket.closed() => None,
                payload = queue.recv() => payload,
            };
        }
    }
}

impl Engine {
    /// Sends from one of our DP ranks to every TP rank of one of the peer's.
    pub fn tell(&self, own_rank: u16, peer: &Peer, peer_rank: u16, mut message: Message) {
        (message.from, message.to) = (Some((Peer::of(&self.config), own_rank)), Some(peer.clone()));
        message.boot = self.boot;
        message.sender = message.kv.map(|_| Sender::of(&self.config));
        let payload = rmp_serde::to_vec_named(&message).expect("a message fits msgpack");
        for address in peer.notify_addresses(peer_rank) {
            let _ = self.post.0.send((address, payload.clone()));
        }
    }
}

/// Serves the notify ports of one DP rank. A message counts once every TP rank has had it.
pub(crate) fn listen(engine: &Rc<Engine>, rank: u16, listeners: Vec<TcpListener>) {
    let arrivals = Rc::new(RefCell::new(HashMap::new()));
    for listener in listeners {
        let (engine, arrivals) = (engine.clone(), arrivals.clone());
        spawn_local(async move {
            while let Ok((stream, _)) = listener.accept().await {
                let (engine, arrivals) = (engine.clone(), arrivals.clone());
                spawn_local(async move {
                    if engine.has(Fault::DeafNotify) {
                        engine.shared.observed.unheard_notifiers.add(1);
                        return std::future::pending().await;
                    }
                    let mut socket = Zmtp::router(stream).await?;
                    loop {
                        let message: Message =
                            rmp_serde::from_slice(&socket.receive().await?).unwrap_or_default();
                        let key = (
                            message.r#type.clone(),
                            message.transfer_id.clone(),
                            message.from.is_some(),
                        );
                        let count = arrivals.borrow_mut().remove(&key).unwrap_or(0) + 1;
                        match count == engine.config.tp {
                            true => handle(&engine, rank, message),
                            false => drop(arrivals.borrow_mut().insert(key, count)),
                        }
                    }
                    #[expect(unreachable_code, reason = "it names the block's type")]
                    std::io::Result::Ok(())
                });
            }
        });
    }
}

fn handle(engine: &Rc<Engine>, rank: u16, message: Message) {
    let config = &engine.config;
    let is_right = |told: &Peer| {
        let handshake_port = told.handshake_port;
        config.has_had_port(handshake_port)
            && *told
                == Peer {
                    handshake_port,
                    ..Peer::of(config)
                }
    };
    match &message.to {
        Some(told) if config.mode.is_moriio() && !is_right(told) => {
            engine.violation(format!("its peer was told that it is {told:?}"))
        }
        Some(_) => {}
        None => {
            engine.expect(
                config.mode.is_moriio() && !config.is_before_0_35(),
                "this release's listener dies of the proxy's message",
            );
            if config.record {
                engine
                    .shared
                    .observed
                    .notices
                    .lock()
                    .unwrap()
                    .push(message.r#type.clone());
            }
        }
    }
    if config.is_sglang() {
        return rooms::receive(engine, rank, message);
    }
    let role = match (config.mode, &*message.r#type) {
        (Mode::NixlPull, "read" | "release") => Role::Prefill,
        (Mode::NixlPull, "read_done") => Role::Decode,
        _ => config.role,
    };
    match (role, &*message.r#type) {
        (Role::Prefill, "read" | "remote_blocks" | "release") => {
            producer::receive(engine, rank, message)
        }
        (Role::Decode, "read_done" | "write_done" | "write_failed") => {
            consumer::receive(engine, rank, message)
        }
        (_, kind) => engine.violation(format!("a {kind:?} message ends its listener for good")),
    }
}
