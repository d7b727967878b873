//! Gives memory back to the kernel once a burst has passed.
//!
//! Doing so holds the allocator's locks for a while, so it happens only after much has become idle.

use std::fs;

use crate::{kernel, server::Server};

/// Roughly what a connection takes while hyper serves it. A quiet stream takes less.
const BYTES_PER_CONNECTION: i64 = 24 << 10;
const WORTH_RETURNING: i64 = 8 << 20;
/// The checks from a return to its first repeat, and the factor by which that distance then grows.
const REPEAT_FACTOR: u64 = 4;

#[derive(Default)]
pub(super) struct IdleMemory {
    /// The least that was idle since memory was last returned.
    least: Option<i64>,
    /// The checks since idle memory last grew by much, and at which of them to return memory again.
    repeat: Option<(u64, u64)>,
}

impl IdleMemory {
    pub fn return_if_due(&mut self, server: &Server) {
        if unexplained_bytes(server).is_some_and(|idle| self.is_due(idle)) {
            kernel::return_free_memory();
            self.least = unexplained_bytes(server);
        }
    }

    /// A return in the midst of a burst leaves what the burst still uses, such as spare buffers.
    /// Freeing that later changes no figure that we see, so each return is repeated, ever more rarely.
    fn is_due(&mut self, idle: i64) -> bool {
        let least = self.least.map_or(idle, |least| least.min(idle));
        self.least = Some(least);
        if idle > least + WORTH_RETURNING {
            self.repeat = Some((0, REPEAT_FACTOR));
            return true;
        }
        let Some((checks, due)) = &mut self.repeat else {
            return false;
        };
        *checks += 1;
        let is_due = checks == due;
        if is_due {
            *due *= REPEAT_FACTOR;
        }
        is_due
    }
}

/// The resident memory that neither bodies nor connections account for.
fn unexplained_bytes(server: &Server) -> Option<i64> {
    let sizes = fs::read_to_string("/proc/self/statm").ok()?;
    let pages: i64 = sizes.split(' ').nth(1)?.parse().ok()?;
    let in_use = server.shared.scheduler.memory.resident() as i64
        + server.connections.len() as i64 * BYTES_PER_CONNECTION;
    Some(pages * rustix::param::page_size() as i64 - in_use)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn memory_is_returned_when_much_has_become_idle_and_then_ever_more_rarely() {
        let mut memory = IdleMemory::default();
        let mut returns_at = |idle: i64| {
            let mut returns = Vec::new();
            for check in 0..100 {
                if memory.is_due(idle << 20) {
                    memory.least = Some(idle << 20);
                    returns.push(check);
                }
            }
            returns
        };
        assert_eq!(returns_at(10), [0; 0]);
        assert_eq!(returns_at(18), [0; 0]);
        assert_eq!(returns_at(40), [0, 4, 16, 64]);
        assert_eq!(returns_at(40), [0; 0]);
        assert_eq!(returns_at(60), [0, 4, 16, 64]);
    }
}
