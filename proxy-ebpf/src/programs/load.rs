//! Copies a header out of a packet with one of the kernel's helpers.

use core::{ffi::c_void, mem::MaybeUninit};

/// `helper` gets a buffer and a length, and returns 0 if it has filled the buffer.
///
/// # Safety
/// `T` must be valid with any bytes in it.
#[inline(always)]
pub unsafe fn with<T: Copy>(helper: impl FnOnce(*mut c_void, u32) -> i64) -> Option<T> {
    const { assert!(size_of::<T>() <= 32 && align_of::<T>() <= 8) };
    let mut buffer = MaybeUninit::<[u64; 4]>::uninit();
    let words = buffer.as_mut_ptr().cast::<u64>();
    // SAFETY: all accesses are within the buffer, and the caller vouches for `T`.
    unsafe {
        // Without CAP_PERFMON the verifier wants even a helper's output initialised, and older ones
        // reject the loop in `memset`. Volatile stores cannot be merged into a call to that.
        words.write_volatile(0);
        words.add(1).write_volatile(0);
        words.add(2).write_volatile(0);
        words.add(3).write_volatile(0);
        (helper(words.cast(), size_of::<T>() as u32) == 0).then(|| words.cast::<T>().read())
    }
}
