//! Reuses the buffers of long request bodies. The allocator would give their pages back to the
//! kernel, and the next body would fault each of them in again.

use std::{cell::RefCell, ops::Range};

/// The allocator keeps smaller buffers by itself, and larger ones are freed on a helper thread.
const SIZES: Range<usize> = 64 << 10..crate::body::HUGE;
/// With this many, a shard keeps at most 8 MiB.
const MAX_SPARES: usize = 4;

thread_local! {
    static SPARES: RefCell<Vec<Vec<u8>>> = const { RefCell::new(Vec::new()) };
}

/// An empty buffer. The budget for bodies counts only their bytes, so little of its room goes unused.
pub(super) fn take(capacity: usize) -> Vec<u8> {
    let fits = |spare: &Vec<u8>| (capacity..capacity + capacity / 2).contains(&spare.capacity());
    let spare =
        SPARES.with_borrow_mut(|spares| Some(spares.remove(spares.iter().rposition(fits)?)));
    spare.unwrap_or_else(|| Vec::with_capacity(capacity))
}

pub(super) fn put(mut buffer: Vec<u8>) {
    if SIZES.contains(&buffer.capacity()) {
        buffer.clear();
        SPARES.with_borrow_mut(|spares| {
            if spares.len() == MAX_SPARES {
                spares.remove(0);
            }
            spares.push(buffer);
        });
    }
}

/// Call this once a second, so that an idle shard keeps none.
pub(crate) fn release() {
    SPARES.take();
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_few_buffers_serve_later_bodies_of_about_their_size_until_they_are_released() {
        let allocations = |sizes: &[usize]| {
            let mut taken = Vec::with_capacity(sizes.len());
            let count = allocation_counter::measure(|| {
                taken.extend(sizes.iter().map(|&size| take(size << 10)))
            });
            for mut buffer in taken {
                assert!(buffer.is_empty());
                buffer.push(1);
                put(buffer);
            }
            count.count_total
        };
        assert_eq!(allocations(&[500; 6]), 6);
        assert_eq!(allocations(&[400; 6]), 2);
        assert_eq!(allocations(&[100, 600]), 2);
        release();
        assert_eq!(allocations(&[600]), 1);
    }
}
