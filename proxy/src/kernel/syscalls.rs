//! Makes the system calls that no dependency offers in a usable form. The proxy's `unsafe` code is
//! here.
#![expect(unsafe_code, reason = "this is the kernel boundary")]

use std::{
    ffi::c_int,
    io,
    os::fd::{AsRawFd, BorrowedFd, FromRawFd, OwnedFd, RawFd},
    ptr, slice,
    sync::atomic::AtomicI64,
    time::Duration,
};

use rustix::mm::{MapFlags, ProtFlags, mmap};

/// aya attaches only through the loader's own handle, which the shards cannot share.
pub(super) fn attach_filter(socket: BorrowedFd<'_>, program: BorrowedFd<'_>) -> io::Result<()> {
    let (socket, program) = (socket.as_raw_fd(), program.as_raw_fd());
    set_option(socket, libc::SOL_SOCKET, libc::SO_ATTACH_BPF, program)
}

fn set_option(socket: RawFd, level: c_int, name: c_int, value: c_int) -> io::Result<()> {
    // SAFETY: the kernel reads only the `int` whose address and size it is given.
    let result = unsafe {
        libc::setsockopt(
            socket,
            level,
            name,
            (&raw const value).cast(),
            size_of_val(&value) as libc::socklen_t,
        )
    };
    match result {
        0 => Ok(()),
        _ => Err(io::Error::last_os_error()),
    }
}

/// Whether a TCP socket has data to send, and its peer answers but has no room for that data.
pub(crate) fn is_peer_full(socket: RawFd) -> bool {
    let mut length = size_of::<libc::tcp_info>() as libc::socklen_t;
    // SAFETY: the struct is plain integers, and the kernel writes at most `length` bytes of it.
    let info = unsafe {
        let mut info: libc::tcp_info = std::mem::zeroed();
        libc::getsockopt(
            socket,
            libc::IPPROTO_TCP,
            libc::TCP_INFO,
            (&raw mut info).cast(),
            &raw mut length,
        );
        info
    };
    // A back-off with nothing in flight comes from window probes. `tcpi_probes` counts those that
    // are unanswered. If the call failed, all of these are 0.
    info.tcpi_backoff > 0 && info.tcpi_unacked == 0 && info.tcpi_probes < 2
}

/// socket2 needs to borrow the socket, which is not possible once hyper owns it.
pub(crate) fn set_user_timeout(socket: RawFd, timeout: Option<Duration>) -> io::Result<()> {
    let milliseconds = timeout.unwrap_or_default().as_millis() as c_int;
    set_option(
        socket,
        libc::IPPROTO_TCP,
        libc::TCP_USER_TIMEOUT,
        milliseconds,
    )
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

const BPF_LINK_CREATE: c_int = 28;
const BPF_LINK_UPDATE: c_int = 29;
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
    let attributes = [program.as_raw_fd() as u32, interface, BPF_XDP, mode as u32];
    let link = bpf(BPF_LINK_CREATE, attributes)?;
    // SAFETY: the call has just opened this descriptor, and nothing else knows it.
    Ok(unsafe { OwnedFd::from_raw_fd(link) })
}

/// Swaps a link's program with no packet in between.
pub(super) fn update_link(link: BorrowedFd<'_>, program: BorrowedFd<'_>) -> io::Result<()> {
    let attributes = [link.as_raw_fd() as u32, program.as_raw_fd() as u32, 0, 0];
    bpf(BPF_LINK_UPDATE, attributes).map(drop)
}

/// Both commands take four 32-bit fields, and read the rest of `bpf_attr` as zero.
fn bpf(command: c_int, attributes: [u32; 4]) -> io::Result<RawFd> {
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

/// Maps the values of an eBPF array for the rest of the process's life. aya can only copy them.
pub(super) fn map_array(array: BorrowedFd<'_>, length: usize) -> io::Result<&'static [AtomicI64]> {
    let (size, access) = (
        length * size_of::<AtomicI64>(),
        ProtFlags::READ | ProtFlags::WRITE,
    );
    // SAFETY: the kernel chooses the address, and refuses a size beyond the array's. The mapping is never
    // removed, and any bits make an integer.
    unsafe {
        let start = mmap(ptr::null_mut(), size, access, MapFlags::SHARED, array, 0)?;
        Ok(slice::from_raw_parts(start.cast(), length))
    }
}

/// Has glibc give each allocation of a megabyte or more a mapping that ends with it. Left alone, it
/// raises that threshold to 32 MiB, and each thread then keeps the largest bodies that it has held.
pub(crate) fn map_large_allocations() {
    #[cfg(target_env = "gnu")]
    // SAFETY: both calls only set a number in the allocator.
    unsafe {
        libc::mallopt(libc::M_MMAP_THRESHOLD, 1 << 20);
        libc::mallopt(libc::M_TRIM_THRESHOLD, 2 << 20);
    }
}

/// Gives the kernel the free pages that glibc keeps between allocations.
pub(crate) fn return_free_memory() {
    #[cfg(target_env = "gnu")]
    // SAFETY: the call takes the allocator's locks, and touches only memory that is free.
    unsafe {
        libc::malloc_trim(0);
    }
}
