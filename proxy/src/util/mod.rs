//! Small parts that know nothing of the proxy.

mod crypto;
pub(crate) mod hash;
mod mutex;
mod number;
#[cfg(any(test, fuzzing))]
pub(crate) mod pieces;
pub(crate) mod runtime;
pub(crate) mod semaphore;
pub(crate) mod spare_buffers;
pub(crate) mod supervisor;
#[cfg(test)]
pub(crate) mod testing;
mod timer;

pub(crate) use self::{
    crypto::{crypto_provider, sha256},
    mutex::lock,
    number::saturate,
    runtime::{NextTurn, bytes_per_turn},
    timer::{LazyTimer, NEVER},
};
