//! Follows the KV events that workers publish, to learn what their prefix caches really hold.
//!
//! All of it runs on a thread of its own. The result is each slot's [`crate::fleet::Reported`], which
//! policies read. Events hold prompts' token ids, which are skipped and never kept.

mod block_table;
mod blocks;
mod message;
mod rank;
mod subscription;
#[cfg(test)]
mod tests;
mod thread;
mod ties;

pub(crate) use self::thread::start;

/// Makes room for one more. Left to itself, a slab would double.
fn reserve_an_eighth<T>(slab: &mut slab::Slab<T>) {
    if slab.len() == slab.capacity() {
        slab.reserve_exact(slab.len() / 8 + 1);
    }
}
