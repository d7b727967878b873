//! Locks a mutex even if another thread panicked while holding it.

use std::sync::{Mutex, MutexGuard, PoisonError};

/// No lock guards data that a panic could leave half changed, so one panic need not spread.
pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
