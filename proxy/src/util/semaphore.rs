//! Changes the size of a semaphore that is in use.

use std::sync::Arc;

use tokio::sync::Semaphore;

/// Permits that are in use are taken away as they come back.
pub(crate) fn resize(semaphore: &Arc<Semaphore>, old: u32, new: u32) {
    semaphore.add_permits(new.saturating_sub(old) as usize);
    let excess = old.saturating_sub(new);
    let in_use = excess - semaphore.forget_permits(excess as usize) as u32;
    let returned = semaphore.clone().acquire_many_owned(in_use);
    tokio::spawn(async { returned.await.map(|permits| permits.forget()) });
}
