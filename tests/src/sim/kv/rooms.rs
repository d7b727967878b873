//! SGLang's transfer. Decode allocates and tells prefill, which only then computes the prompt and sends its KV.
//!
//! A leg that ends tells its partner nothing, which is the worst that SGLang does. That one then waits until
//! it is closed, or for `--defer-timeout-ms`.

use std::{
    cell::RefCell,
    collections::HashMap,
    net::{IpAddr, SocketAddr},
    rc::Rc,
};

use serde_json::Value;
use tokio::{
    sync::Notify,
    task::spawn_local,
    time::{sleep, timeout},
};

use super::{
    peer::number,
    post::Message,
    transfer::{self, Transfer},
};
use crate::sim::{
    Role,
    engine::{Blocks, Engine, take},
    model::Digest,
    request::Request,
};

#[derive(Default)]
pub(crate) struct Rooms {
    /// By the rank that got it, and its room.
    mail: RefCell<HashMap<(u16, String), Message>>,
    arrived: Notify,
}

/// `None` if decode cannot reach prefill's bootstrap server.
pub(super) async fn read(
    engine: &Engine,
    request: &Request,
    rank: u16,
    params: Value,
) -> Option<Transfer> {
    let config = &engine.config;
    let room = params["bootstrap_room"]
        .as_i64()
        .and_then(|room| u64::try_from(room).ok());
    let host = params["bootstrap_host"]
        .as_str()
        .and_then(|host| host.parse::<IpAddr>().ok());
    let Some((room, server)) = room.zip(
        host.zip(number(&params["bootstrap_port"]))
            .map(SocketAddr::from),
    ) else {
        engine.violation("a leg lacks a room or a bootstrap address");
        return None;
    };
    let (id, is_prefill) = (room.to_string(), config.role == Role::Prefill);
    engine.expect(engine.seen_transfers.insert(&id), "a room was used before");
    engine.expect(
        request.sequences.len() == 1,
        "the rooms of a batch do not suit one rank",
    );
    engine.expect(
        !request.scores_prompt,
        "decode's answer lacks the prompt's logprobs",
    );
    let peer = if is_prefill {
        engine.expect(
            server == SocketAddr::new(config.host, config.handshake_port),
            "its leg names another bootstrap server",
        );
        engine.expect(
            room % u64::from(config.dp) == u64::from(rank),
            "its room stands for another rank",
        );
        None
    } else {
        let ranks = transfer::query(server).await?;
        let by_room = room % ranks.len() as u64;
        let prefill_rank = params["disagg_prefill_dp_rank"].as_u64().unwrap_or(by_room);
        Some(transfer::peer_in(ranks.get(&prefill_rank.to_string())?)?)
    };
    Some(Transfer {
        id,
        rank,
        is_prefill,
        peer,
        params,
    })
}

pub(super) fn receive(engine: &Rc<Engine>, rank: u16, message: Message) {
    let (engine, key) = (engine.clone(), (rank, message.transfer_id.clone()));
    engine.rooms.mail.borrow_mut().insert(key.clone(), message);
    engine.rooms.arrived.notify_waiters();
    spawn_local(async move {
        sleep(engine.config.defer_timeout).await;
        engine.rooms.mail.borrow_mut().remove(&key);
    });
}

async fn wait_for_partner(engine: &Engine, transfer: &Transfer) -> Option<Message> {
    let (rooms, key) = (&engine.rooms, (transfer.rank, transfer.id.clone()));
    let wait = async {
        loop {
            let message = rooms.mail.borrow_mut().remove(&key);
            match message {
                Some(message) => return message,
                None => rooms.arrived.notified().await,
            }
        }
    };
    let message = timeout(engine.config.defer_timeout, wait).await.ok();
    engine
        .shared
        .observed
        .expired_holds
        .add(message.is_none().into());
    message
}

/// Runs either side. Returns the KV, prefill's cache hits and the leg's blocks, or `None` if the partner never came.
pub(crate) async fn meet(
    engine: &Engine,
    request: &Request,
    transfer: &Transfer,
) -> Option<(Digest, u64, Blocks)> {
    let Transfer { id, rank, .. } = transfer;
    if let Some(prefill) = &transfer.peer {
        take(engine.config.queue_time).await;
        let blocks = engine
            .allocate(*rank, request.prompt_tokens + request.max_tokens)
            .await;
        engine.tell(*rank, prefill, 0, Message::new("allocated", id));
        let written = wait_for_partner(engine, transfer).await?;
        engine.shared.observed.transfers.add(1);
        return Some((written.kv? ^ engine.weights(), written.cached, blocks));
    }
    let (decode, decode_rank) = wait_for_partner(engine, transfer).await?.from?;
    let blocks = engine.allocate(*rank, request.prompt_tokens).await;
    let (kv, cached) = (request.sequences[0], engine.compute(*rank, request).await);
    engine.tell(
        *rank,
        &decode,
        decode_rank,
        Message {
            kv: Some(kv ^ engine.weights()),
            cached,
            ..Message::new("written", id)
        },
    );
    take(engine.config.answer_time).await;
    Some((kv, cached, blocks))
}
