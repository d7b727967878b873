//! The calls that aya does not offer in a form that we can use.
#![expect(unsafe_code, reason = "this is the kernel boundary")]

use std::{
    io,
    os::fd::{AsRawFd, BorrowedFd},
};

/// aya attaches only through the loader's own handle, which the shards cannot share.
pub(super) fn attach_filter(socket: BorrowedFd<'_>, program: BorrowedFd<'_>) -> io::Result<()> {
    let program = program.as_raw_fd();
    // SAFETY: both descriptors are open, and the value is the `int` that the option expects.
    let result = unsafe {
        libc::setsockopt(
            socket.as_raw_fd(),
            libc::SOL_SOCKET,
            libc::SO_ATTACH_BPF,
            (&raw const program).cast(),
            size_of_val(&program) as libc::socklen_t,
        )
    };
    match result {
        0 => Ok(()),
        _ => Err(io::Error::last_os_error()),
    }
}
