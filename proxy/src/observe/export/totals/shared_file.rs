//! A value in memory that the processes of a takeover share. It is whole even if one of them is killed as it writes.

use std::{
    fs::File,
    io,
    os::{fd::OwnedFd, unix::fs::FileExt},
    sync::Arc,
    thread,
    time::{Duration, Instant},
};

use rustix::fs::{FlockOperation, MemfdFlags, fcntl_lock, memfd_create};
use serde::{Serialize, de::DeserializeOwned};

/// The file begins with the place and the length of the current JSON.
const HEADER: u64 = 16;
/// Whoever holds the lock for longer has been stopped.
const LOCK_TIMEOUT: Duration = Duration::from_secs(2);

/// Never duplicate its descriptor. Closing the copy would release this process's lock.
pub(super) struct SharedFile(pub Arc<File>);

impl From<OwnedFd> for SharedFile {
    fn from(descriptor: OwnedFd) -> Self {
        Self(Arc::new(descriptor.into()))
    }
}

impl SharedFile {
    pub fn new() -> io::Result<Self> {
        let file = Self::from(memfd_create("pdproxy-totals", MemfdFlags::CLOEXEC)?);
        file.0.set_len(HEADER)?;
        Ok(file)
    }

    pub fn update<T: Default + Serialize + DeserializeOwned>(
        &mut self,
        change: impl FnOnce(&mut T),
    ) -> io::Result<T> {
        // Unlike `flock`, this lock belongs to the process and not to the descriptor that all share.
        let give_up = Instant::now() + LOCK_TIMEOUT;
        while let Err(error) = fcntl_lock(&self.0, FlockOperation::NonBlockingLockExclusive) {
            if Instant::now() > give_up {
                return Err(error.into());
            }
            thread::sleep(Duration::from_millis(1));
        }
        let result = self.rewrite(change);
        let _ = fcntl_lock(&self.0, FlockOperation::Unlock);
        result
    }

    fn rewrite<T: Default + Serialize + DeserializeOwned>(
        &self,
        change: impl FnOnce(&mut T),
    ) -> io::Result<T> {
        let mut header = [0_u64; 2];
        self.0
            .read_exact_at(bytemuck::bytes_of_mut(&mut header), 0)?;
        let [start, length] = header;
        let mut old = vec![0; length as usize];
        self.0.read_exact_at(&mut old, start)?;
        let mut value = if old.is_empty() {
            T::default()
        } else {
            serde_json::from_slice(&old)?
        };
        change(&mut value);

        // The new JSON goes before or after the old, which stays current until the header is written.
        let new = serde_json::to_vec(&value)?;
        let fits_before = HEADER + new.len() as u64 <= start;
        let place = if fits_before {
            HEADER
        } else {
            HEADER.max(start + length)
        };
        self.0.write_all_at(&new, place)?;
        self.0
            .write_all_at(bytemuck::bytes_of(&[place, new.len() as u64]), 0)?;
        Ok(value)
    }
}
