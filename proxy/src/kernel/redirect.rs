//! Attaches the programs that pass a worker's bytes from socket to socket, and shares their budgets.

use std::{
    fs::File,
    os::fd::AsFd,
    path::Path,
    sync::atomic::{AtomicI64, Ordering::SeqCst},
};

use anyhow::{Context, Result, bail, ensure};
use aya::{
    Ebpf,
    maps::{Map, SockHash},
    programs::{CgroupAttachMode, SkMsg, SockOps},
};
use pdproxy_ebpf::{Connection, MAX_SOCKETS};

use super::{object::program, syscalls};

/// The most that waits unread outside TCP's own buffers. The kernel keeps about a kilobyte for each write,
/// so a stream that is stuck takes about as much memory here as it may there.
pub(super) const MAX_UNREAD: i64 = 256 << 10;

pub(super) fn open_cgroup(path: &Path) -> Result<File> {
    let problem = |what| format!("--ebpf-redirect-cgroup: {} {what}", path.display());
    let cgroup = File::open(path).with_context(|| problem("cannot be opened"))?;
    ensure!(
        path.join("cgroup.controllers").exists(),
        problem("is no cgroup v2 directory")
    );
    Ok(cgroup)
}

/// Returns the budgets, of which a socket has the one at its descriptor.
pub(super) fn attach(cgroup: File, ebpf: &mut Ebpf) -> Result<&'static [AtomicI64]> {
    let (Some(Map::Array(budgets)), Some(senders)) = (ebpf.map("BUDGETS"), ebpf.map("SENDERS"))
    else {
        bail!("its maps are missing");
    };
    let budgets = syscalls::map_array(budgets.fd().as_fd(), MAX_SOCKETS as usize)?;
    let senders = SockHash::<_, Connection>::try_from(senders)?
        .fd()
        .try_clone()?;
    let redirect = program::<SkMsg>(ebpf, "redirect_write")?;
    redirect.load()?;
    redirect.attach(&senders)?;
    let pairing = program::<SockOps>(ebpf, "pair_sockets")?;
    pairing.load()?;
    pairing.attach(cgroup, CgroupAttachMode::Single)?;
    Ok(budgets)
}

pub(super) fn detach(ebpf: &mut Ebpf) {
    if let Ok(pairing) = program::<SockOps>(ebpf, "pair_sockets") {
        let _ = pairing.unload();
    }
}

/// How many more bytes the kernel may redirect to one socket.
#[derive(Clone, Copy)]
pub(crate) struct Budget(pub(super) &'static AtomicI64);

impl Budget {
    /// Call this only while the worker has nothing under way, or new bytes could pass those in TCP.
    pub fn renew(self) {
        self.0.store(MAX_UNREAD, SeqCst);
    }

    pub fn give_back(self, read: usize) {
        self.0.fetch_add(read as i64, SeqCst);
    }

    /// If so, the rest of the answer comes by TCP.
    pub fn is_spent(self) -> bool {
        self.0.load(SeqCst) < 0
    }
}
