//! Attaches the program that gives each new connection to the least loaded shard.
//!
//! The program counts the connections that it pins to each shard. It cannot see them close, so each
//! shard reports that through a map.

use std::{
    cell::Cell,
    net::TcpListener,
    sync::{Arc, Mutex},
};

use anyhow::Result;
use aya::{
    Ebpf,
    maps::{Array, MapData, ReusePortSockArray},
    programs::SkReuseport,
};
use tracing::Level;

use super::object::{PER_SHARD_MAPS, load_program, program, take_map};
use crate::util::lock;

pub(crate) struct Pinning {
    pinned: Array<MapData, u64>,
    released: Mutex<Array<MapData, u64>>,
}

/// What the control thread needs to attach the program.
pub(super) struct Steering {
    program: &'static str,
    listeners: ReusePortSockArray<MapData>,
    pub pinning: Arc<Pinning>,
}

impl Steering {
    pub fn load(ebpf: &mut Ebpf) -> Result<Self> {
        let mut program = "pin_and_log";
        if !tracing::enabled!(Level::DEBUG) || load_program(ebpf, program).is_err() {
            program = "pin_connection";
            load_program(ebpf, program)?;
        }
        let [listeners, pinned, released] = PER_SHARD_MAPS;
        let pinning = Pinning {
            pinned: take_map(ebpf, pinned)?,
            released: Mutex::new(take_map(ebpf, released)?),
        };
        Ok(Self {
            program,
            listeners: take_map(ebpf, listeners)?,
            pinning: Arc::new(pinning),
        })
    }

    /// Replaces whatever program the port's group has. On the `extra` ports the program selects no
    /// listener, but with it the kernel moves a closing listener's connections to another listener.
    pub fn attach(
        &mut self,
        ebpf: &mut Ebpf,
        listeners: &[TcpListener],
        extra: &[&[TcpListener]],
    ) -> Result<()> {
        for (shard, listener) in (0..).zip(listeners) {
            // A socket that is in the map already cannot be put there again.
            let _ = self.listeners.clear_index(&shard);
            self.listeners.set(shard, listener, 0)?;
        }
        let program = program::<SkReuseport>(ebpf, self.program)?;
        for group in extra.iter().chain([&listeners]) {
            program.attach(&group[0])?;
        }
        Ok(())
    }
}

impl Pinning {
    /// Connections that the kernel has given to each shard.
    pub fn pinned(&self) -> impl Iterator<Item = u64> {
        self.pinned.iter().map(Result::unwrap_or_default)
    }
}

/// Reports one shard's load to the kernel, which computes it as connections pinned minus
/// connections released.
pub(crate) struct ShardLoad {
    pinning: Arc<Pinning>,
    shard: u32,
    open: Cell<u64>,
    /// Pinned connections that the shard has accepted, or has stopped expecting.
    accounted: Cell<u64>,
    pinned_at_last_reconcile: Cell<u64>,
}

impl ShardLoad {
    pub fn new(pinning: Arc<Pinning>, shard: u32) -> Self {
        Self {
            pinning,
            shard,
            open: Cell::new(0),
            accounted: Cell::new(0),
            pinned_at_last_reconcile: Cell::new(0),
        }
    }

    pub fn accepted(&self) {
        self.open.update(|open| open + 1);
        self.accounted.update(|accounted| accounted + 1);
    }

    pub fn closed(&self) {
        self.open.update(|open| open - 1);
        self.publish();
    }

    /// Corrects the shard's count of connections. It drops SYNs that have not become connections
    /// within a whole interval, and stops counting accepts that the program did not send here.
    pub fn reconcile(&self) {
        let Ok(pinned) = self.pinning.pinned.get(&self.shard, 0) else {
            return;
        };
        let overdue = self.pinned_at_last_reconcile.replace(pinned);
        self.accounted
            .update(|accounted| accounted.clamp(overdue, pinned));
        self.publish();
    }

    fn publish(&self) {
        let released = self.accounted.get().wrapping_sub(self.open.get());
        // A failed write only skews the balance until the next one.
        let _ = lock(&self.pinning.released).set(self.shard, released, 0);
    }
}
