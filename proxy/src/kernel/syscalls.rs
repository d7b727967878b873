//! Makes the system calls that no dependency offers in a usable form. The proxy's `unsafe` code is
//! here.
#![expect(unsafe_code, reason = "this is the kernel boundary")]

use std::{
    io,
    os::fd::{AsRawFd, BorrowedFd, FromRawFd, OwnedFd, RawFd},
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

/// Asks the scheduler to run this thread ahead of others when it wakes. Its share of the core stays
/// the same. Linux before 6.12 ignores the request. A refusal is harmless, so it is not reported.
pub(crate) fn shorten_time_slice() {
    const SLICE_NANOS: u64 = 300_000;
    const SIZE: usize = size_of::<libc::sched_attr>();
    // SAFETY: the struct is plain integers, and each call stays within the size that it is given.
    unsafe {
        let mut attributes: libc::sched_attr = std::mem::zeroed();
        if libc::syscall(libc::SYS_sched_getattr, 0, &raw mut attributes, SIZE, 0) == 0
            && attributes.sched_policy == libc::SCHED_OTHER as u32
        {
            attributes.sched_runtime = SLICE_NANOS;
            // Helper threads must not inherit the short slice, or the shard could not go ahead of
            // them.
            attributes.sched_flags = libc::SCHED_FLAG_RESET_ON_FORK as u64;
            libc::syscall(libc::SYS_sched_setattr, 0, &raw const attributes, 0);
        }
    }
}

const BPF_LINK_CREATE: libc::c_int = 28;
const BPF_LINK_UPDATE: libc::c_int = 29;
const BPF_XDP: u32 = 37;

#[derive(Clone, Copy, Debug)]
pub(super) enum XdpMode {
    Generic = 1 << 1,
    Native = 1 << 2,
}

/// aya falls back from a link to netlink, which can replace another's program and outlives the
/// process. A link does neither, and its descriptor can be passed to a successor.
pub(super) fn link_xdp(
    program: BorrowedFd<'_>,
    interface: u32,
    mode: XdpMode,
) -> io::Result<OwnedFd> {
    let link = bpf(
        BPF_LINK_CREATE,
        [program.as_raw_fd() as u32, interface, BPF_XDP, mode as u32],
    )?;
    // SAFETY: the call has just opened this descriptor, and nothing else knows it.
    Ok(unsafe { OwnedFd::from_raw_fd(link) })
}

/// Swaps a link's program with no packet in between.
pub(super) fn update_link(link: BorrowedFd<'_>, program: BorrowedFd<'_>) -> io::Result<()> {
    bpf(
        BPF_LINK_UPDATE,
        [link.as_raw_fd() as u32, program.as_raw_fd() as u32, 0, 0],
    )
    .map(drop)
}

/// Both commands take four 32-bit fields, and read the rest of `bpf_attr` as zero.
fn bpf(command: libc::c_int, attributes: [u32; 4]) -> io::Result<RawFd> {
    // SAFETY: the kernel reads the given number of bytes, and these commands follow no pointer.
    let result = unsafe {
        libc::syscall(
            libc::SYS_bpf,
            command,
            attributes.as_ptr(),
            size_of_val(&attributes),
        )
    };
    match result {
        0.. => Ok(result as RawFd),
        _ => Err(io::Error::last_os_error()),
    }
}
