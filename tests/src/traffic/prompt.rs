//! A prompt as traces record it, and a chat that has the same prefixes.

use std::{io::Write, rc::Rc};

use bytes::Bytes;

use crate::sim::tokenizer::BYTES_PER_TOKEN;

#[derive(Clone)]
pub struct Prompt {
    pub tokens: u64,
    pub block_tokens: u64,
    /// Prompts that begin with the same ids begin with the same text.
    pub ids: Rc<[u32]>,
    /// The blocks from this one on are its session's own.
    pub shared_blocks: usize,
    pub session: u64,
}

fn mix(first: u64, second: u64) -> u64 {
    fastrand::Rng::with_seed(first.rotate_left(32) ^ second).u64(..)
}

impl Prompt {
    /// Each block's hash, which covers all before it.
    pub fn hashes(&self) -> impl Iterator<Item = u64> {
        self.ids.iter().enumerate().scan(0, |chain, (index, &id)| {
            let own = if index < self.shared_blocks {
                0
            } else {
                mix(self.session, id.into())
            };
            *chain = mix(*chain, own + 1);
            Some(*chain)
        })
    }

    pub fn body(&self, max_tokens: u64) -> Bytes {
        let head = r#"{"model":"sim","stream":true,"messages":[{"role":"user","content":""#;
        let (length, block) = (
            self.tokens as usize * BYTES_PER_TOKEN,
            self.block_tokens as usize * BYTES_PER_TOKEN,
        );
        let mut body = Vec::with_capacity(length + block + 128);
        body.extend(head.as_bytes());
        for hash in self.hashes() {
            let (start, letters) = (body.len(), hash.to_le_bytes().map(|byte| b'a' + byte % 26));
            body.extend_from_slice(&letters);
            body.extend_from_slice(b" and so ");
            while body.len() < start + block {
                body.extend_from_within(start..body.len().min(2 * start + block - body.len()));
            }
        }
        body.resize(head.len() + length, b' ');
        write!(body, r#""}}],"max_tokens":{max_tokens}}}"#).expect("a Vec has room");
        body.into()
    }
}
