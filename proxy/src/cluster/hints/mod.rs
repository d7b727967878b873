//! Lets many daemons route as one. Each sends the others *hints*: which prefixes and sessions it has
//! placed on which slots, and how much work it has there.
//!
//! A daemon connects to every other member and sends on those connections only. So a process that
//! has handed its ports to a successor still reports the streams that it drains. All of this runs
//! on a thread of its own, and a shard does no more than put a change in a queue.

mod addresses;
pub(crate) mod format;
mod inbound;
mod outbound;
mod publisher;
mod signature;
mod state;
mod thread;

pub(crate) use self::{signature::PeerKey, thread::PeersHandle};
