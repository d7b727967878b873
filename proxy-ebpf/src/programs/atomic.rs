//! Atomic operations on map values, which programs on several CPUs change at once.

use core::intrinsics::{AtomicOrdering::Relaxed, atomic_cxchg, atomic_xadd};

/// # Safety
/// `counter` must point into a map value.
#[inline(always)]
pub unsafe fn add(counter: *mut u64, amount: u64) {
    // SAFETY: map values are aligned and outlive the program's run.
    unsafe { atomic_xadd::<u64, u64, { Relaxed }>(counter, amount) };
}

/// Moves a TCP sequence mark forward to `to` and returns how far it moved.
///
/// # Safety
/// `mark` must point into a map value.
#[inline(always)]
pub unsafe fn advance(mark: *mut u32, to: u32) -> u32 {
    // A lost race that outlasts the tries is made up for by the socket's next segment.
    for _ in 0..3 {
        // SAFETY: map values are aligned and outlive the program's run.
        let from = unsafe { mark.read_volatile() };
        let distance = to.wrapping_sub(from);
        if distance as i32 <= 0 {
            break;
        }
        // SAFETY: as above.
        if unsafe { atomic_cxchg::<u32, { Relaxed }, { Relaxed }>(mark, from, to) }.1 {
            return distance;
        }
    }
    0
}
