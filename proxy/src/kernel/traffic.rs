//! Measures the TCP traffic to each worker.
//!
//! This module tells the kernel's programs which worker a socket belongs to, and reads their
//! counters.

use std::{
    fs::File,
    os::fd::{AsFd, AsRawFd},
    sync::{
        Arc, Mutex, OnceLock,
        atomic::{AtomicBool, AtomicI64, Ordering::Relaxed},
    },
};

use anyhow::{Context, Result};
use aya::{
    Ebpf,
    maps::{Array, HashMap, MapData},
    programs::{CgroupAttachMode, ProgramFd, SockOps, SocketFilter},
};
use pdproxy_ebpf::{MAX_WORKERS, SocketProgress, WorkerTraffic};
use socket2::SockRef;

use super::{
    cgroup,
    object::{program, take_map},
    redirect::{self, Budget},
    redirect_check, syscalls,
};
use crate::util::lock;

pub(crate) struct Traffic {
    filter: ProgramFd,
    sockets: Mutex<HashMap<MapData, u64, SocketProgress>>,
    workers: Mutex<Array<MapData, WorkerTraffic>>,
    free_indices: Mutex<Vec<u32>>,
    watches_senders: AtomicBool,
    /// Present once answers are redirected.
    budgets: OnceLock<&'static [AtomicI64]>,
}

impl Traffic {
    pub(super) fn load(ebpf: &mut Ebpf) -> Result<Self> {
        let filter = program::<SocketFilter>(ebpf, "count_arrivals")?;
        filter.load()?;
        Ok(Self {
            filter: filter.fd()?.try_clone()?,
            sockets: Mutex::new(take_map(ebpf, "SOCKETS")?),
            workers: Mutex::new(take_map(ebpf, "WORKERS")?),
            free_indices: Mutex::new((0..MAX_WORKERS).rev().collect()),
            watches_senders: AtomicBool::new(false),
            budgets: OnceLock::new(),
        })
    }

    pub(super) fn watch_senders(&self, ebpf: &mut Ebpf) -> Result<()> {
        let watcher = program::<SockOps>(ebpf, "watch_sender")?;
        watcher.load()?;
        let path = cgroup::own_directory()?;
        let cgroup =
            File::open(&path).with_context(|| format!("cannot open {}", path.display()))?;
        // Despite the name this makes a link, which shares the cgroup with other programs.
        watcher.attach(cgroup, CgroupAttachMode::Single)?;
        self.watches_senders.store(true, Relaxed);
        Ok(())
    }

    pub(super) fn redirect_within(self: &Arc<Self>, cgroup: File, ebpf: &mut Ebpf) -> Result<()> {
        let budgets = redirect::attach(cgroup, ebpf)?;
        let counter = self.new_counter().context("no counter is free")?;
        redirect_check::run(&counter, budgets).inspect_err(|_| redirect::detach(ebpf))?;
        self.budgets.get_or_init(|| budgets);
        Ok(())
    }

    /// A zeroed counter, or `None` if all are taken.
    pub fn new_counter(self: &Arc<Self>) -> Option<Arc<WorkerCounter>> {
        let index = lock(&self.free_indices).pop()?;
        let traffic = self.clone();
        let counter = Arc::new(WorkerCounter { traffic, index });
        let zeroed = lock(&self.workers).set(index, WorkerTraffic::default(), 0);
        zeroed.ok().map(|()| counter)
    }
}

/// One worker's place in the kernel's table, free again once its last socket has closed.
pub(crate) struct WorkerCounter {
    traffic: Arc<Traffic>,
    index: u32,
}

impl WorkerCounter {
    pub fn read(&self) -> Option<WorkerTraffic> {
        lock(&self.traffic.workers).get(&self.index, 0).ok()
    }

    /// Without `sock_ops`, segments sent, retransmits and round-trip time are not measured.
    pub fn watches_senders(&self) -> bool {
        self.traffic.watches_senders.load(Relaxed)
    }

    pub fn redirects(&self) -> bool {
        self.traffic.budgets.get().is_some()
    }

    /// Starts counting a socket, before it connects. A socket that cannot be counted still works.
    pub fn count(
        self: &Arc<Self>,
        socket: SockRef<'_>,
        may_redirect: bool,
    ) -> Option<CountedSocket> {
        let budgets = self.traffic.budgets.get().filter(|_| may_redirect);
        self.count_with(socket, budgets.copied().unwrap_or_default())
    }

    /// Bytes may be redirected to the socket if `budgets` has a place for it.
    pub(super) fn count_with(
        self: &Arc<Self>,
        socket: SockRef<'_>,
        budgets: &'static [AtomicI64],
    ) -> Option<CountedSocket> {
        let cookie = socket.cookie().ok()?;
        let descriptor = socket.as_raw_fd();
        let budget = budgets.get(descriptor as usize).map(Budget);
        let progress = SocketProgress {
            worker: self.index,
            budget: budget.map_or(0, |_| descriptor as u32),
            ..SocketProgress::default()
        };
        lock(&self.traffic.sockets)
            .insert(cookie, progress, 0)
            .ok()?;
        let counter = self.clone();
        // The kernel may redirect to it from now on, so it is returned even if the filter is refused.
        let _ = syscalls::attach_filter(socket.as_fd(), self.traffic.filter.as_fd());
        Some(CountedSocket {
            counter,
            cookie,
            budget,
        })
    }
}

impl Drop for WorkerCounter {
    fn drop(&mut self) {
        lock(&self.traffic.free_indices).push(self.index);
    }
}

/// Drop this after its socket, so that the kernel still knows the socket as it closes.
pub(crate) struct CountedSocket {
    counter: Arc<WorkerCounter>,
    cookie: u64,
    pub budget: Option<Budget>,
}

impl Drop for CountedSocket {
    fn drop(&mut self) {
        let _ = lock(&self.counter.traffic.sockets).remove(&self.cookie);
    }
}
