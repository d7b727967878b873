//! The transfer that a leg asks for, read as each connector reads it.

use std::net::SocketAddr;

use serde_json::Value;

use super::rooms;
use crate::{
    harness::Client,
    sim::{
        Mode, Role,
        engine::Engine,
        peer::{self, Peer, number},
        request::Request,
    },
};

pub(crate) struct Transfer {
    /// What pairs the two legs.
    pub id: String,
    /// The rank that runs this leg.
    pub rank: u16,
    /// Whether this leg computes the KV. NIXL's pull goes by the leg, and the others by the worker's role.
    pub is_prefill: bool,
    /// Only MoRI-IO tells prefill who its peer is.
    pub peer: Option<Peer>,
    pub params: Value,
}

impl Transfer {
    /// `None` where a real engine would raise or never pair the leg.
    pub async fn read(
        engine: &Engine,
        request: &Request,
        rank: u16,
        params: Value,
    ) -> Option<Self> {
        let mode = engine.config.mode;
        if mode == Mode::Sglang {
            return rooms::read(engine, request, rank, params).await;
        }
        let is_prefill = match mode {
            Mode::NixlPull => params["do_remote_decode"] == true,
            _ => engine.config.role == Role::Prefill,
        };
        engine.expect(
            is_prefill || engine.config.is_consumer(),
            "a producer may load KV into blocks that a step still writes",
        );
        engine.expect(
            engine.config.role != Role::Regular,
            "a worker with no connector was sent params",
        );
        engine.expect(
            request.sequences.len() == 1,
            "several sequences share one transfer",
        );
        engine.expect(
            !request.scores_prompt,
            "a transfer is wasted on prompt logprobs",
        );
        let text = |key: &str| params[key].as_str().unwrap_or_default().to_owned();
        let id = match mode {
            Mode::Read | Mode::Write | Mode::Mooncake | Mode::Sglang => text("transfer_id"),
            Mode::NixlPull if is_prefill => request.engine_id(),
            Mode::NixlPull => text("remote_request_id"),
            Mode::NixlPush if engine.config.is_before(36) => request.id.clone(),
            Mode::NixlPush => text("transfer_id"),
        };
        let may_repeat = mode == Mode::NixlPush && is_prefill;
        let is_fresh = !id.is_empty() && (engine.seen_transfers.insert(&id) || may_repeat);
        engine.expect(is_fresh, "what pairs a leg is missing or was used before");

        let peer = match mode {
            _ if !is_fresh => return None,
            Mode::Read if is_prefill && engine.config.plain_ids => None,
            Mode::Read | Mode::Write => Some(peer::read(engine, request, &params)?),
            _ if is_prefill => None,
            Mode::NixlPull | Mode::NixlPush => Some(nixl_peer(&params).or_else(|| lacks(engine))?),
            Mode::Mooncake | Mode::Sglang => Some(mooncake_peer(engine, &params).await?),
        };
        Some(Self {
            id,
            rank,
            is_prefill,
            peer,
            params,
        })
    }
}

fn lacks<T>(engine: &Engine) -> Option<T> {
    engine.violation("a decode leg lacks a param without which it waits for ever");
    None
}

fn nixl_peer(params: &Value) -> Option<Peer> {
    params["remote_engine_id"]
        .as_str()
        .and(params["remote_request_id"].as_str())?;
    let address = SocketAddr::new(
        params["remote_host"].as_str()?.parse().ok()?,
        number(&params["remote_port"])?,
    );
    Some(Peer::one_rank(address, number(&params["tp_size"])?))
}

/// An engine that the bootstrap server does not know makes a failed load, as after a restart.
async fn mooncake_peer(engine: &Engine, params: &Value) -> Option<Peer> {
    let server = params["remote_bootstrap_addr"]
        .as_str()
        .and_then(|url| url.strip_prefix("http://")?.parse().ok());
    let (server, wanted) = server
        .zip(params["remote_engine_id"].as_str())
        .or_else(|| lacks(engine))?;
    let ranks = query(server).await?;
    peer_in(ranks.values().find(|rank| rank["engine_id"] == wanted)?)
}

/// A bootstrap server's list of ranks.
pub(super) async fn query(server: SocketAddr) -> Option<serde_json::Map<String, Value>> {
    let mut client = Client::connect(server).await.ok()?;
    let mut answer = client.send("GET /query", &[], "").await.ok()?;
    serde_json::from_str(&answer.try_text().await.ok()?).ok()
}

pub(super) fn peer_in(rank: &Value) -> Option<Peer> {
    let workers = &rank["worker_addr"];
    Some(Peer::one_rank(
        workers["0"]["0"].as_str()?.parse().ok()?,
        workers.as_object()?.len() as u16,
    ))
}
