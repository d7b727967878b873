//! Builds the single-threaded runtime that each shard and the control thread runs.
//!
//! Long jobs go to the runtime's helper threads, which have a low priority so that they delay no
//! token.

use std::io;

use rustix::process::{getpriority_process, setpriority_process};
use tokio::runtime::{Builder, LocalOptions, LocalRuntime};

/// At this niceness a shard that wakes runs first, and a helper still gets a tenth of a busy core.
const HELPERS_NICENESS: i32 = 10;
/// Helpers look up names, scan and free huge bodies, and render scrapes.
const MAX_HELPERS: usize = 512;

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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_helpers_get_a_low_priority() {
        let (niceness, runtime) = (|| getpriority_process(None).unwrap(), build().unwrap());
        let own = niceness();
        let helpers = runtime.block_on(runtime.spawn_blocking(niceness)).unwrap();
        assert_eq!((helpers, niceness()), (own.max(10), own));
    }
}
