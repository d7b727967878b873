//! Tries redirecting on a connection of the proxy's own, before any worker's depends on it.
//!
//! A kernel's version does not say whether it is safe. Debian's Linux 6.1 reports a part of some writes as
//! unsent although it has delivered them, so the worker would send those bytes twice.

use std::{
    io::{Read, Write},
    net::{Ipv4Addr, TcpListener},
    sync::{Arc, atomic::AtomicI64},
    time::Duration,
};

use anyhow::{Context, Result, ensure};
use socket2::{Domain, SockRef, Socket, Type};

use super::{WorkerCounter, redirect::MAX_UNREAD};

/// With an odd size, some writes span two of the kernel's pages.
const WRITE: usize = 1007;
const TIMEOUT: Option<Duration> = Some(Duration::from_secs(2));

pub(super) fn run(counter: &Arc<WorkerCounter>, budgets: &'static [AtomicI64]) -> Result<()> {
    let past_budget = Vec::from_iter((0..MAX_UNREAD + (16 << 10)).map(|place| (place % 251) as u8));
    let received = pass(counter, budgets, &past_budget, false)?;
    let redirected = counter.read().map_or(0, |traffic| traffic.redirected_bytes);
    ensure!(redirected > 0, "the proxy is not in that cgroup");
    ensure!(
        received == past_budget,
        "this kernel garbles redirected bytes"
    );
    let received = pass(counter, budgets, b"last words", true)?;
    ensure!(
        received == b"last words",
        "this kernel loses redirected bytes at a reset"
    );
    Ok(())
}

/// Returns what arrives once a worker has written `answer`, and has closed or reset its connection.
fn pass(
    counter: &Arc<WorkerCounter>,
    budgets: &'static [AtomicI64],
    answer: &[u8],
    resets: bool,
) -> Result<Vec<u8>> {
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?;
    let mut leg = Socket::new(Domain::IPV4, Type::STREAM, None)?;
    let counted = counter.count_with(SockRef::from(&leg), budgets);
    let budget = counted.as_ref().and_then(|counted| counted.budget);
    budget.context("its socket cannot be listed")?.renew();
    leg.set_read_timeout(TIMEOUT)?;
    leg.connect(&listener.local_addr()?.into())?;

    let (mut worker, _) = listener.accept()?;
    worker.set_write_timeout(TIMEOUT)?;
    SockRef::from(&worker).set_linger(resets.then_some(Duration::ZERO))?;
    answer
        .chunks(WRITE)
        .try_for_each(|piece| worker.write_all(piece))?;
    drop(worker);

    let mut received = Vec::new();
    // A reset ends the reading with an error.
    let _ = leg.read_to_end(&mut received);
    Ok(received)
}
