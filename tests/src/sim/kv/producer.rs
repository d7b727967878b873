//! The prefill side of a transfer.

use std::{cell::RefCell, collections::HashMap, rc::Rc};

use serde_json::{Value, json};
use tokio::{
    task::{AbortHandle, spawn_local},
    time::sleep,
};

use crate::sim::{
    Mode,
    engine::{Blocks, Engine, RecentIds},
    model::Digest,
    peer::Peer,
    post::Message,
    request::Request,
    transfer::Transfer,
};

#[derive(Default)]
pub(crate) struct Producer {
    held: RefCell<HashMap<String, Held>>,
    /// Transfers for which decode has allocated before prefill finished.
    allocated: RefCell<HashMap<String, Allocation>>,
    over: RecentIds,
}

struct Allocation {
    /// Ours, as decode addressed it.
    rank: u16,
    decode: Peer,
    decode_rank: u16,
    decode_boot: u64,
}

struct Held {
    rank: u16,
    decode: Option<Peer>,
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

/// An engine that is aborted tells decode only over MoRI-IO, and only if their TP sizes are equal.
struct AbortNotice<'a>(&'a Engine, Option<&'a Transfer>);

impl Drop for AbortNotice<'_> {
    fn drop(&mut self) {
        if let Self(
            engine,
            Some(Transfer {
                id,
                rank,
                peer: Some(decode),
                ..
            }),
        ) = self
            && engine.producer.over.insert(id)
            && decode.tp == engine.config.tp
        {
            give_up_write(engine, id, *rank, decode);
        }
    }
}

fn give_up_write(engine: &Engine, id: &str, rank: u16, decode: &Peer) {
    engine.producer.allocated.borrow_mut().remove(id);
    if engine.config.mode == Mode::Write {
        (0..decode.dp)
            .for_each(|to| engine.tell(rank, decode, to, Message::new("write_failed", id)));
    }
}

/// Computes the prompt, keeps its blocks and returns the params and cache hits for the answer.
pub(crate) async fn prefill(
    engine: &Rc<Engine>,
    request: &Request,
    transfer: &Transfer,
) -> (Value, u64) {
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
        request.ends_by_length || request.returned_ids.is_some(),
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
    }
    if matches!(config.mode, Mode::Write | Mode::Mooncake) {
        engine.expect(
            config.ranks().len() == 1 || request.rank.is_some(),
            "decode is told prefill's rank, so it must be pinned",
        );
    }

    let mut on_abort = AbortNotice(engine, Some(transfer));
    let blocks = engine.allocate(transfer.rank, request.prompt_tokens).await;
    let cached = engine.compute(transfer.rank, request).await;
    on_abort.1 = None;
    engine.shared.observed.handed_over.add(1);

    let block_ids = vec![engine.boot, fastrand::u64(..1 << 31)];
    let answer = match config.mode {
        Mode::Read | Mode::Write => moriio_params(engine, transfer, &block_ids, cached),
        Mode::NixlPull | Mode::NixlPush => {
            nixl_params(engine, request, transfer.rank, &block_ids, cached)
        }
        Mode::Mooncake | Mode::Sglang => Value::Null,
    };
    if !engine.producer.over.contains(&transfer.id) {
        let expiry = spawn_local(expire(engine.clone(), transfer.id.clone())).abort_handle();
        let (rank, decode, kv) = (
            transfer.rank,
            transfer.peer.clone(),
            request.sequences[0] ^ engine.weights(),
        );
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
    (answer, cached)
}

fn moriio_params(engine: &Engine, transfer: &Transfer, block_ids: &[u64], cached: u64) -> Value {
    let config = &engine.config;
    let mut params = json!({
        "do_remote_prefill": true, "do_remote_decode": false, "transfer_id": transfer.id,
        "remote_block_ids": [block_ids], "remote_engine_id": format!("{}:{}", config.host, config.handshake_port),
        "remote_host": config.host, "tp_size": config.tp,
        "remote_handshake_port": config.handshake_port.to_string(), "remote_notify_port": config.notify_port.to_string(),
        "remote_dp_rank": transfer.rank, "remote_dp_rank_override": true,
        "remote_dp_size": config.dp, "remote_dp_size_local": Peer::of(config).ranks_per_node,
        "remote_prefill_cached_tokens": cached,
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

/// Stands for whatever another request has put into the blocks.
pub(crate) const REUSED: Digest = 0;

/// A float that no decode leg may round.
pub(crate) const LEASE_EXPIRY: f64 = 1_234_567.123_456_789;

fn nixl_params(
    engine: &Engine,
    request: &Request,
    rank: u16,
    block_ids: &[u64],
    cached: u64,
) -> Value {
    let config = &engine.config;
    let place_on_node = rank - config.ranks().start;
    let mut params = json!({
        "do_remote_prefill": true, "do_remote_decode": false, "remote_block_ids": [block_ids],
        "remote_engine_id": engine.id_of(rank), "remote_request_id": request.engine_id(),
        "remote_host": config.host, "remote_port": config.notify_port + place_on_node * config.tp,
        "tp_size": config.tp, "pp_size": 1, "dcp_size": 1, "remote_num_tokens": request.prompt_tokens - u64::from(config.shortens_prompts()),
        "remote_blocks_expiry_time": LEASE_EXPIRY,
        "transfer_mode": if config.mode == Mode::NixlPush { "push" } else { "pull" },
    });
    if !config.is_before_0_35() {
        params["remote_prefill_cached_tokens"] = cached.into();
    }
    params
}

async fn expire(engine: Rc<Engine>, id: String) {
    sleep(engine.config.defer_timeout).await;
    if let Some(held) = finish(&engine, &id) {
        engine.shared.observed.expired_holds.add(1);
        held.decode
            .iter()
            .for_each(|decode| give_up_write(&engine, &id, held.rank, decode));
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
    let Some(allocation) = producer.allocated.borrow_mut().remove(id) else {
        return;
    };
    if let Some(held) = finish(engine, id) {
        engine.expect(
            allocation.rank == held.rank,
            "decode notified a rank that did not run the prefill",
        );
        // The write goes nowhere, and decode is never told.
        if engine.has_stale_keys_for(
            &allocation.decode,
            allocation.decode_rank,
            allocation.decode_boot,
        ) {
            return;
        }
        // MoRI-IO writes to the worker that the prefill leg named, whoever asked for it.
        let decode = held.decode.as_ref().unwrap_or(&allocation.decode);
        let done = Message {
            kv: Some(held.kv),
            ..Message::new("write_done", id)
        };
        engine.tell(held.rank, decode, allocation.decode_rank, done);
    }
}

pub(crate) fn receive(engine: &Engine, rank: u16, message: Message) {
    let id = &message.transfer_id;
    match (&*message.r#type, message.from) {
        ("remote_blocks", Some((decode, decode_rank))) => {
            if message
                .engine
                .is_some_and(|wanted| wanted != engine.id_of(rank))
            {
                engine.tell(rank, &decode, decode_rank, Message::new("write_failed", id));
            } else if !engine.producer.over.contains(id) {
                engine.producer.allocated.borrow_mut().insert(
                    id.clone(),
                    Allocation {
                        rank,
                        decode,
                        decode_rank,
                        decode_boot: message.boot,
                    },
                );
                write_if_ready(engine, id);
            }
        }
        ("read", Some((decode, decode_rank))) => {
            // MoRI-IO reads whatever the blocks hold by now, and only a restart makes that fail.
            let held = finish(engine, id)
                .filter(|held| held.rank == rank && held.block_ids == message.blocks);
            let reads_anyway =
                engine.config.mode == Mode::Read && message.blocks.first() == Some(&engine.boot);
            let kv = held.map(|held| held.kv).or(reads_anyway.then_some(REUSED));
            engine.tell(
                rank,
                &decode,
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
