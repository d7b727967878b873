//! Reuses the buffers of long bodies. The allocator would give their pages back to the
//! kernel, and the next body would fault each of them in again.

use std::{cell::RefCell, ops::Range};

use bytes::Bytes;

/// The allocator keeps smaller buffers by itself, and larger ones are rare.
const SIZES: Range<usize> = 64 << 10..2 << 20;
const MAX_SPARE_BYTES: usize = 8 << 20;

thread_local! {
    static SPARES: RefCell<Vec<Vec<u8>>> = const { RefCell::new(Vec::new()) };
}

/// An empty buffer. The budget for bodies counts only their bytes, so little of its room goes unused.
pub(crate) fn take(capacity: usize) -> Vec<u8> {
    let fits = |spare: &Vec<u8>| (capacity..capacity + capacity / 2).contains(&spare.capacity());
    let spare =
        SPARES.with_borrow_mut(|spares| Some(spares.remove(spares.iter().rposition(fits)?)));
    spare.unwrap_or_else(|| Vec::with_capacity(capacity))
}

pub(crate) fn put(mut buffer: Vec<u8>) {
    if SIZES.contains(&buffer.capacity()) {
        buffer.clear();
        SPARES.with_borrow_mut(|spares| {
            spares.push(buffer);
            while spares.iter().map(Vec::capacity).sum::<usize>() > MAX_SPARE_BYTES {
                spares.remove(0);
            }
        });
    }
}

/// Its room becomes a spare once no slice of it is left.
pub(crate) fn share(buffer: Vec<u8>) -> Bytes {
    match SIZES.contains(&buffer.capacity()) {
        true => Bytes::from_owner(Borrowed(buffer)),
        false => buffer.into(),
    }
}

struct Borrowed(Vec<u8>);

impl AsRef<[u8]> for Borrowed {
    fn as_ref(&self) -> &[u8] {
        &self.0
    }
}

impl Drop for Borrowed {
    fn drop(&mut self) {
        put(std::mem::take(&mut self.0));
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
                drop(share(buffer).slice(..1));
            }
            count.count_total
        };
        assert_eq!(allocations(&[1900; 6]), 6);
        assert_eq!(allocations(&[1500; 6]), 2);
        assert_eq!(allocations(&[100, 600]), 2);
        release();
        assert_eq!(allocations(&[600]), 1);
    }
}
