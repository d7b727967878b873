//! Gives memory back to the kernel once a burst has passed.
//!
//! Doing so holds the allocator's locks for a while, so it happens only when much has become idle.

use std::fs;

use crate::{kernel, server::Server};

/// Roughly what a connection takes while hyper serves it. A quiet stream takes less.
const BYTES_PER_CONNECTION: i64 = 24 << 10;
const WORTH_RETURNING: i64 = 8 << 20;

#[derive(Default)]
pub(super) struct IdleMemory {
    /// The least that was idle since memory was last returned.
    least: Option<i64>,
}

impl IdleMemory {
    pub fn return_if_grown(&mut self, server: &Server) {
        let Some(idle) = unexplained_bytes(server) else {
            return;
        };
        let least = self.least.map_or(idle, |least| least.min(idle));
        self.least = Some(least);
        if idle > least + WORTH_RETURNING {
            kernel::return_free_memory();
            self.least = unexplained_bytes(server);
        }
    }
}

/// The resident memory that neither bodies nor connections account for.
fn unexplained_bytes(server: &Server) -> Option<i64> {
    let sizes = fs::read_to_string("/proc/self/statm").ok()?;
    let pages: i64 = sizes.split(' ').nth(1)?.parse().ok()?;
    let in_use = server.exchanges.uploads.budget.used() as i64
        + server.connections.len() as i64 * BYTES_PER_CONNECTION;
    Some(pages * rustix::param::page_size() as i64 - in_use)
}
