//! The prefill side of a MoRI-IO transfer.

use std::{cell::RefCell, collections::HashMap, rc::Rc};

use serde_json::{Value, json};
use tokio::{
    task::{AbortHandle, spawn_local},
    time::sleep,
};

use super::{
    Mode,
    engine::{Blocks, Engine, RecentIds, take},
    peer::Peer,
    post::Message,
    request::{Digest, Request},
    transfer::Transfer,
};

#[derive(Default)]
pub(super) struct Producer {
    held: RefCell<HashMap<String, Held>>,
    /// Transfers for which decode has allocated before prefill finished, with both ranks.
    allocated: RefCell<HashMap<String, (u16, u16)>>,
    over: RecentIds,
}

struct Held {
    rank: u16,
    decode: Peer,
    kv: Digest,
    block_ids: Vec<u64>,
    expiry: AbortHandle,
    _blocks: Blocks,
}

impl Drop for Held {
    fn drop(&mut self) {
        self.expiry.abort();
    }
}

/// An engine that is aborted tells decode only if their TP sizes are equal.
struct AbortNotice<'a>(&'a Engine, Option<&'a Transfer>);

impl Drop for AbortNotice<'_> {
    fn drop(&mut self) {
        if let Self(engine, Some(transfer)) = self
            && engine.producer.over.insert(&transfer.id)
            && transfer.peer.tp == engine.config.tp
        {
            give_up_write(engine, &transfer.id, transfer.rank, transfer.peer);
        }
    }
}

fn give_up_write(engine: &Engine, id: &str, rank: u16, decode: Peer) {
    engine.producer.allocated.borrow_mut().remove(id);
    if engine.config.mode == Mode::Write {
        (0..decode.dp)
            .for_each(|to| engine.tell(rank, decode, to, Message::new("write_failed", id)));
    }
}

/// Computes the prompt, keeps its blocks and returns the params for the answer.
pub(super) async fn prefill(engine: &Rc<Engine>, request: &Request, transfer: &Transfer) -> Value {
    let (config, params) = (&engine.config, &transfer.params);
    engine.expect(
        params["do_remote_decode"] == true && params["do_remote_prefill"] != true,
        "wrong flags on a prefill leg",
    );
    engine.expect(
        request.max_tokens == 1 && !request.stream,
        "a prefill leg must ask for one token and no stream",
    );
    engine.expect(
        request.ends_by_length,
        "a prefill leg could stop on its first token",
    );
    if config.mode == Mode::Write {
        let has_keys = params
            .get("remote_engine_id")
            .and(params.get("remote_block_ids"))
            .is_some();
        engine.expect(
            has_keys,
            "the scheduler raises without remote_engine_id and remote_block_ids",
        );
        engine.expect(
            config.dp == 1 || request.rank.is_some(),
            "WRITE needs prefill's rank pinned",
        );
    }

    let mut on_abort = AbortNotice(engine, Some(transfer));
    let blocks = engine.allocate(transfer.rank, request.prompt_tokens).await;
    take(config.prefill_time).await;
    on_abort.1 = None;

    let block_ids = vec![engine.boot, fastrand::u64(..1 << 31)];
    let answer = answer_params(engine, transfer, &block_ids);
    if !engine.producer.over.contains(&transfer.id) {
        let expiry = spawn_local(expire(engine.clone(), transfer.id.clone())).abort_handle();
        let (rank, decode, kv) = (transfer.rank, transfer.peer, request.sequences[0]);
        let held = Held {
            rank,
            decode,
            kv,
            block_ids,
            expiry,
            _blocks: blocks,
        };
        engine
            .producer
            .held
            .borrow_mut()
            .insert(transfer.id.clone(), held);
        write_if_ready(engine, &transfer.id);
    }
    answer
}

fn answer_params(engine: &Engine, transfer: &Transfer, block_ids: &[u64]) -> Value {
    let config = &engine.config;
    let mut params = json!({
        "do_remote_prefill": true, "do_remote_decode": false, "transfer_id": transfer.id,
        "remote_block_ids": [block_ids], "remote_engine_id": format!("{}:{}", config.host, config.handshake_port),
        "remote_host": config.host, "tp_size": config.tp,
        "remote_handshake_port": config.handshake_port.to_string(), "remote_notify_port": config.notify_port.to_string(),
        "remote_dp_rank": transfer.rank, "remote_dp_rank_override": true,
        "remote_dp_size": config.dp, "remote_dp_size_local": config.dp,
        "remote_prefill_cached_tokens": config.cached_tokens,
    });
    if let Some(params) = params.as_object_mut().filter(|_| config.is_before_0_35()) {
        let always = [
            "do_remote_prefill",
            "do_remote_decode",
            "remote_block_ids",
            "remote_engine_id",
            "tp_size",
        ];
        params.retain(|key, _| {
            always.contains(&&**key) || (key == "transfer_id" && !config.is_0_19())
        });
    }
    params
}

async fn expire(engine: Rc<Engine>, id: String) {
    sleep(engine.config.defer_timeout).await;
    if let Some(held) = finish(&engine, &id) {
        engine.shared.observed.expired_holds.add(1);
        give_up_write(&engine, &id, held.rank, held.decode);
    }
}

fn finish(engine: &Engine, id: &str) -> Option<Held> {
    engine.producer.over.insert(id);
    engine.producer.held.borrow_mut().remove(id)
}

fn write_if_ready(engine: &Engine, id: &str) {
    let producer = &engine.producer;
    if !producer.held.borrow().contains_key(id) {
        return;
    }
    let Some((rank, decode_rank)) = producer.allocated.borrow_mut().remove(id) else {
        return;
    };
    if let Some(held) = finish(engine, id) {
        engine.expect(
            rank == held.rank,
            "decode notified a rank that did not run the prefill",
        );
        // The write goes to the worker that the prefill leg named, whoever asked for it.
        let done = Message {
            kv: Some(held.kv),
            ..Message::new("write_done", id)
        };
        engine.tell(rank, held.decode, decode_rank, done);
    }
}

pub(super) fn receive(engine: &Engine, rank: u16, message: Message) {
    let id = &message.transfer_id;
    match (&*message.r#type, message.from) {
        ("remote_blocks", Some((_, decode_rank))) => {
            if !engine.producer.over.contains(id) {
                engine
                    .producer
                    .allocated
                    .borrow_mut()
                    .insert(id.clone(), (rank, decode_rank));
                write_if_ready(engine, id);
            }
        }
        ("read", Some((decode, decode_rank))) => {
            // RDMA reads whatever the blocks hold by now. Only a restart makes it fail.
            let held = finish(engine, id)
                .filter(|held| held.rank == rank && held.block_ids == message.blocks);
            let kv = (message.blocks.first() == Some(&engine.boot))
                .then(|| held.map_or(0, |held| held.kv));
            engine.tell(
                rank,
                decode,
                decode_rank,
                Message {
                    kv,
                    ..Message::new("read_done", id)
                },
            );
        }
        _ => {
            engine.producer.allocated.borrow_mut().remove(id);
            let held = finish(engine, id);
            engine.expect(
                held.is_none_or(|held| held.rank == rank),
                "a release came to the wrong rank",
            );
        }
    }
}
