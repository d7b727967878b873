//! What happens when two workers whose caches are unlike exchange KV.

use clap::{Args, ValueEnum};
use serde::{Deserialize, Serialize};

use crate::sim::{Mode, SimConfig, peer::Peer};

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum, Serialize, Deserialize)]
pub enum Dtype {
    Bfloat16,
    Float16,
}

#[derive(Clone, Debug, Args, Serialize, Deserialize)]
pub struct KvFormat {
    /// What /metrics gives as the block size. The prefix cache has blocks of 16 tokens all the same
    #[arg(long, default_value_t = 16)]
    pub block_size: u32,
    #[arg(long, default_value = "auto")]
    pub kv_cache_dtype: String,
    #[arg(long, default_value = "bfloat16")]
    pub dtype: Dtype,
    /// Have the same cache on every TP rank, so that READ works between unequal TP sizes
    #[arg(long)]
    pub mla: bool,
    /// End the engine of any decode worker that gets its KV, for a cause that nothing shows
    #[arg(long)]
    pub kills_partner: bool,
}

/// What the sender of KV is, as far as that decides whether the transfer works.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Sender {
    format: KvFormat,
    release: String,
}

pub(crate) enum Mismatch {
    /// NIXL's handshake refuses the peer, and the request fails.
    Refused,
    /// A real engine would die or hang, or give wrong text.
    Fatal(&'static str),
    /// The engine dies, and the proxy could not have known.
    Unseen,
}

impl Sender {
    pub fn of(config: &SimConfig) -> Self {
        Self {
            format: config.format.clone(),
            release: config.vllm_version.clone(),
        }
    }

    pub fn mismatch(&self, peer: &Peer, decode: &SimConfig) -> Option<Mismatch> {
        let (theirs, own) = (&self.format, &decode.format);
        let has_other_type = theirs.kv_cache_dtype != own.kv_cache_dtype
            || (own.kv_cache_dtype == "auto" && theirs.dtype != own.dtype);
        if theirs.kills_partner {
            Some(Mismatch::Unseen)
        } else if matches!(decode.mode, Mode::NixlPull | Mode::NixlPush) {
            (has_other_type || self.release != decode.vllm_version).then_some(Mismatch::Refused)
        } else if has_other_type {
            Some(Mismatch::Fatal("it was given KV of another type"))
        } else if theirs.block_size != own.block_size {
            Some(Mismatch::Fatal("it was given blocks of another size"))
        } else {
            (decode.mode == Mode::Read && peer.tp != decode.tp && !own.mla)
                .then_some(Mismatch::Fatal("READ cannot reshard between TP sizes"))
        }
    }
}
