//! Locks a mutex even if another thread panicked while holding it.

use std::sync::{Mutex, MutexGuard, PoisonError};

/// No mutex here guards data that a panic could leave half changed, so poisoning is ignored.
pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
