//! The transfer that a leg asks for.

use serde_json::Value;

use super::{
    engine::Engine,
    peer::{self, Peer},
    request::Request,
};

pub(super) struct Transfer {
    pub id: String,
    /// The rank that runs this leg.
    pub rank: u16,
    pub peer: Peer,
    pub params: Value,
}

impl Transfer {
    /// `None` where a real engine would raise or never pair the leg.
    pub fn read(engine: &Engine, request: &Request, rank: u16, params: Value) -> Option<Self> {
        engine.expect(
            request.sequences.len() == 1,
            "several sequences share one transfer",
        );
        engine.expect(
            !request.scores_prompt,
            "a transfer is wasted on prompt logprobs",
        );
        let id = params["transfer_id"]
            .as_str()
            .unwrap_or_default()
            .to_owned();
        let is_fresh = !id.is_empty() && engine.seen_transfers.insert(&id);
        engine.expect(
            is_fresh,
            "a leg's transfer_id is missing or was used before",
        );
        let peer = peer::read(engine, request, &params).filter(|_| is_fresh)?;
        Some(Self {
            id,
            rank,
            peer,
            params,
        })
    }
}
