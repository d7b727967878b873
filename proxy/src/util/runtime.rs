//! Builds the single-threaded runtime that each shard and the control thread runs.
//!
//! Long jobs go to the runtime's helper threads, which have a low priority so that they delay no
//! token.

use std::{
    io,
    pin::Pin,
    task::{Context, Poll},
};

use rustix::process::{getpriority_process, setpriority_process};
use tokio::{
    runtime::{Builder, LocalOptions, LocalRuntime},
    task::{JoinHandle, spawn_local, yield_now},
};

/// At this niceness a shard that wakes runs first, and a helper still gets a tenth of a busy core.
const HELPERS_NICENESS: i32 = 10;
/// Helpers look up names, scan and free huge bodies, and render scrapes.
const MAX_HELPERS: usize = 512;

/// After moving this much of a body, a shard serves its other sockets before it goes on. Each turn
/// costs a system call, so only a body that takes milliseconds to move gets short ones.
pub(crate) fn bytes_per_turn(body_length: usize) -> usize {
    if body_length <= 1 << 20 {
        256 << 10
    } else {
        64 << 10
    }
}

pub(crate) fn build() -> io::Result<LocalRuntime> {
    Builder::new_current_thread()
        .enable_all()
        .max_blocking_threads(MAX_HELPERS)
        .thread_name("helper")
        .on_thread_start(lower_priority)
        .build_local(LocalOptions::default())
}

/// Gives the calling thread a helper's priority. On Linux, these calls concern only that thread.
pub(crate) fn lower_priority() {
    if getpriority_process(None).is_ok_and(|niceness| niceness < HELPERS_NICENESS) {
        let _ = setpriority_process(None, HELPERS_NICENESS);
    }
}

/// Waits until the thread has looked at its other sockets. A plain yield would not, as hyper polls
/// a request again without returning to the runtime.
pub(crate) struct NextTurn(JoinHandle<()>);

impl NextTurn {
    pub fn new() -> Self {
        Self(spawn_local(yield_now()))
    }
}

impl Future for NextTurn {
    type Output = ();

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<()> {
        Pin::new(&mut self.0).poll(cx).map(drop)
    }
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;

    use super::*;

    #[tokio::test(flavor = "local")]
    async fn polling_again_does_not_bring_the_next_turn() {
        let mut turn = NextTurn::new();
        for _ in 0..100 {
            assert!((&mut turn).now_or_never().is_none());
        }
        turn.await;
    }

    #[test]
    fn only_helpers_get_a_low_priority() {
        let (niceness, runtime) = (|| getpriority_process(None).unwrap(), build().unwrap());
        let own = niceness();
        let helpers = runtime.block_on(runtime.spawn_blocking(niceness)).unwrap();
        assert_eq!((helpers, niceness()), (own.max(10), own));
    }
}
