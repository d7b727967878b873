//! The decode side of a transfer.

use std::{cell::RefCell, collections::HashMap, rc::Rc};

use tokio::{
    sync::oneshot,
    task::spawn_local,
    time::{sleep, timeout},
};

use crate::sim::{
    Mode,
    engine::{Blocks, Engine, RecentIds, take},
    kv_format::Mismatch,
    model::Digest,
    peer::number,
    post::Message,
    producer::{LEASE_EXPIRY, REUSED},
    request::Request,
    transfer::Transfer,
};

#[derive(Default)]
pub(crate) struct Consumer {
    /// In WRITE an entry keeps its blocks after its request is gone, until prefill or the proxy
    /// says how the write ended.
    waiting: RefCell<HashMap<String, Waiting>>,
    failed: RecentIds,
    /// Those of `failed` whose blocks prefill may have been told of.
    freed: RecentIds,
}

struct Waiting {
    rank: u16,
    blocks: Blocks,
    loaded: oneshot::Sender<(Digest, Blocks)>,
}

impl Transfer {
    fn prefill_rank(&self, engine: &Engine) -> u16 {
        let reads_only_rank_0 = engine.config.mode == Mode::Read && engine.config.is_before_0_35();
        number(&self.params["remote_dp_rank"])
            .filter(|_| !reads_only_rank_0)
            .unwrap_or(0)
    }

    fn tell_prefill(&self, engine: &Engine, message: Message) {
        if let Some(prefill) = &self.peer {
            engine.tell(self.rank, prefill, self.prefill_rank(engine), message);
        }
    }

    /// What decode does for a leg that it rejects, or that is closed before it has blocks.
    pub fn release(&self, engine: &Engine) {
        self.tell_prefill(engine, Message::new("release", &self.id));
    }
}

struct ReleaseOnAbort<'a>(&'a Engine, Option<&'a Transfer>);

impl Drop for ReleaseOnAbort<'_> {
    fn drop(&mut self) {
        self.1.iter().for_each(|transfer| transfer.release(self.0));
    }
}

/// A READ that is given up frees its own blocks.
struct ForgetRead<'a>(&'a Engine, &'a str);

impl Drop for ForgetRead<'_> {
    fn drop(&mut self) {
        self.0.consumer.waiting.borrow_mut().remove(self.1);
    }
}

/// Waits for the prompt's KV. `None` is a failed load.
pub(crate) async fn load(
    engine: &Rc<Engine>,
    request: &Request,
    transfer: &Transfer,
) -> Option<(Digest, Blocks)> {
    let (config, params, id) = (&engine.config, &transfer.params, &transfer.id);
    engine.expect(
        params["do_remote_prefill"] == true && params["do_remote_decode"] != true,
        "wrong flags on a decode leg",
    );
    engine.expect(
        !config.mode.is_moriio() || params["remote_dp_rank"].is_u64(),
        "a decode leg must name prefill's rank",
    );
    engine.expect(
        params["remote_prefill_cached_tokens"].is_u64() || config.is_before_0_35(),
        "the transfer would be billed as a cache hit",
    );

    let mut on_abort = ReleaseOnAbort(engine, Some(transfer));
    take(config.queue_time).await;
    let blocks = engine
        .allocate(transfer.rank, request.prompt_tokens + request.max_tokens)
        .await;
    if engine.consumer.failed.contains(id) {
        return None;
    }
    on_abort.1 = None;
    let (loaded, arrival) = oneshot::channel();
    engine.consumer.waiting.borrow_mut().insert(
        id.clone(),
        Waiting {
            rank: transfer.rank,
            blocks,
            loaded,
        },
    );

    let (kv, blocks) = match config.mode {
        Mode::Read | Mode::NixlPull => {
            engine.expect(
                config.mode == Mode::Read || params["remote_blocks_expiry_time"] == LEASE_EXPIRY,
                "prefill's params were changed",
            );
            let _forget = ForgetRead(engine, id);
            let blocks =
                serde_json::from_value(params["remote_block_ids"][0].clone()).unwrap_or_default();
            engine.expect(
                params["remote_engine_id"].is_string(),
                "a READ leg lacks prefill's engine id",
            );
            transfer.tell_prefill(
                engine,
                Message {
                    blocks,
                    ..Message::new("read", id)
                },
            );
            timeout(config.defer_timeout / 2, arrival)
                .await
                .ok()?
                .ok()?
        }
        Mode::Sglang => unreachable!("its legs meet in a room"),
        Mode::NixlPush | Mode::Mooncake => {
            let wanted = params["remote_engine_id"].as_str().map(str::to_owned);
            transfer.tell_prefill(
                engine,
                Message {
                    engine: wanted,
                    ..Message::new("remote_blocks", id)
                },
            );
            spawn_local(give_up_later(engine.clone(), id.clone()));
            arrival.await.ok()?
        }
        Mode::Write => {
            let tied_elsewhere = params["remote_dp_rank_override"] == true
                && transfer.rank != transfer.prefill_rank(engine);
            match params["is_request_leader"]
                .as_bool()
                .unwrap_or(!tied_elsewhere)
            {
                true => transfer.tell_prefill(engine, Message::new("remote_blocks", id)),
                false => engine.violation("no rank notifies prefill, so the leg hangs"),
            }
            arrival.await.ok()?
        }
    };
    if kv == REUSED {
        engine.shared.observed.late_reads.add(1);
        engine.expect(
            config.may_read_late,
            "it read blocks that prefill had let go of",
        );
        let prompt = (transfer.rank, request.salt.clone(), request.sequences[0]);
        engine.spoiled.borrow_mut().insert(prompt);
        return Some((kv, blocks));
    }
    // A decode that pulls computes whatever its prompt has beyond prefill's, and READ always its last token.
    // WRITE does too, but only after it has cached the block with that token, if that block is full.
    let computes_last = config.mode == Mode::Read
        || (config.mode == Mode::Write
            && !request
                .prompt_tokens
                .is_multiple_of(config.format.block_size.into()))
        || (config.mode == Mode::NixlPull
            && params["remote_num_tokens"].as_u64() < Some(request.prompt_tokens));
    let kv = match kv ^ engine.weights() {
        kv if computes_last && kv == request.all_but_last => request.sequences[0],
        kv => kv,
    };
    engine.expect(
        kv == request.sequences[0],
        "it decodes from KV that is not its prompt's",
    );
    engine.shared.observed.transfers.add(1);
    Some((kv, blocks))
}

/// Mooncake gives up like this after 480 s. Real NIXL push never does, and no proxy can free its
/// blocks once prefill has died, so a chaos run with concurrent legs could not end with none held.
async fn give_up_later(engine: Rc<Engine>, id: String) {
    sleep(engine.config.defer_timeout * 2).await;
    if engine.consumer.waiting.borrow_mut().remove(&id).is_some() {
        engine.shared.observed.expired_holds.add(1);
    }
}

pub(crate) fn receive(engine: &Engine, rank: u16, message: Message) {
    let (consumer, id) = (&engine.consumer, &message.transfer_id);
    let mut all = consumer.waiting.borrow_mut();
    if all.get(id).is_some_and(|waiting| waiting.rank != rank) {
        // Prefill sends its own `write_failed` to every rank, not knowing which has the leg.
        return engine.expect(
            message.from.is_some() && message.kv.is_none(),
            "a message came to the wrong rank",
        );
    }
    let sender = message
        .from
        .as_ref()
        .filter(|_| engine.config.mode == Mode::Read);
    let is_stale = sender
        .is_some_and(|(prefill, rank)| engine.has_stale_keys_for(prefill, *rank, message.boot));
    let senders = message.sender.as_ref().zip(message.from.as_ref());
    let mismatch = senders.and_then(|(sender, (peer, _))| sender.mismatch(peer, &engine.config));
    match mismatch {
        Some(Mismatch::Fatal(what)) => engine.violation(what),
        Some(Mismatch::Unseen) => {
            engine.shared.observed.deaths.add(1);
            return engine.crashed.notify_one();
        }
        Some(Mismatch::Refused) | None => {}
    }
    match (
        all.remove(id),
        message.kv.filter(|_| !is_stale && mismatch.is_none()),
    ) {
        (Some(waiting), Some(kv)) => drop(waiting.loaded.send((kv, waiting.blocks))),
        (None, Some(_)) => engine.expect(
            !consumer.freed.contains(id),
            "prefill wrote into blocks that were freed",
        ),
        (waiting, None) => {
            consumer.failed.insert(id);
            if waiting.is_some() {
                consumer.freed.insert(id);
            }
        }
    }
}
