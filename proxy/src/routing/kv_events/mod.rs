//! Follows the KV events that workers publish, to learn what their prefix caches really hold.
//!
//! All of it runs on a thread of its own. The result is each slot's [`crate::fleet::Reported`], which
//! policies read. Events hold prompts' token ids, which are skipped and never kept.

mod blocks;
mod message;
mod rank;

mod subscription;
#[cfg(test)]
mod tests;
mod thread;

pub(crate) use self::thread::start;
