//! Keeps a worker that is slow to read a large body from counting as vanished.
//!
//! `TCP_USER_TIMEOUT` ends a connection whose host acknowledges nothing, but also one whose live
//! peer has no room for more data. So it is lifted for as long as the latter is the case.

use std::{os::fd::RawFd, time::Duration};

use crate::kernel;

/// A host that has acknowledged nothing for this long is gone.
pub(super) const VANISHED_AFTER: Duration = Duration::from_secs(10);

pub(crate) struct UserTimeout {
    socket: RawFd,
    is_lifted: bool,
}

impl UserTimeout {
    pub fn of(socket: RawFd) -> Self {
        Self {
            socket,
            is_lifted: false,
        }
    }

    /// Call this every few seconds, and only while the socket is open. It makes no system call for
    /// a stream that is being relayed.
    pub fn update(&mut self, may_be_sending: bool) {
        let should_lift = (may_be_sending || self.is_lifted) && kernel::is_peer_full(self.socket);
        let timeout = (!should_lift).then_some(VANISHED_AFTER);
        if should_lift != self.is_lifted && kernel::set_user_timeout(self.socket, timeout).is_ok() {
            self.is_lifted = should_lift;
        }
    }
}
