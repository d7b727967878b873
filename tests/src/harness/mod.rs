//! Starts the built proxy beside simulated workers, and talks to it over real sockets.

mod answer;
mod callgrind;
pub mod cgroup;
mod client;
mod cluster;
mod identity;
pub mod netns;
pub mod packet;
mod process;
mod proxy;

use std::{
    io::Write,
    net::Ipv4Addr,
    sync::{LazyLock, Mutex},
    time::{Duration, Instant},
};

use rustix::process::{Resource, geteuid, getrlimit, setrlimit};
use tokio::net::TcpSocket;

pub use self::{
    answer::{Ending, Generated, expected_text, request_body},
    callgrind::{Callgrind, Instructions},
    client::{Client, Reply},
    cluster::{Cluster, Layout, worker},
    identity::Identity,
    process::Process,
    proxy::{Metrics, Ports, Proxy},
};

/// No test waits on a clock. This only turns a hang into a failure.
pub const PATIENCE: Duration = Duration::from_secs(60);

pub async fn eventually(what: &str, holds: impl AsyncFnMut() -> bool) {
    assert!(comes_true(holds).await, "gave up waiting until {what}");
}

async fn comes_true(mut holds: impl AsyncFnMut() -> bool) -> bool {
    let give_up = Instant::now() + PATIENCE;
    while !holds().await {
        if Instant::now() >= give_up {
            return false;
        }
        tokio::time::sleep(Duration::from_millis(10)).await;
    }
    true
}

/// The first of `count` consecutive free ports, below those that the kernel hands out itself.
pub fn free_ports(count: u16) -> u16 {
    const RANGE: std::ops::Range<u16> = 10_000..28_000;
    static NEXT: LazyLock<Mutex<u16>> = LazyLock::new(|| fastrand::u16(RANGE).into());
    let mut next = NEXT.lock().unwrap();
    loop {
        let first = if *next + count < RANGE.end {
            *next
        } else {
            RANGE.start
        };
        *next = first + count;
        if (first..*next).all(is_free) {
            return first;
        }
    }
}

/// The socket never listens. A process that another test is starting holds a copy of it until it
/// execs, and a copy that listened would keep the port from the program that it is meant for.
fn is_free(port: u16) -> bool {
    let socket = TcpSocket::new_v4().expect("a socket");
    socket.set_reuseaddr(true).expect("an option that TCP has");
    socket.bind((Ipv4Addr::LOCALHOST, port).into()).is_ok()
}

pub fn raise_file_limit() {
    let mut limit = getrlimit(Resource::Nofile);
    limit.current = limit.maximum;
    setrlimit(Resource::Nofile, limit).expect("the soft limit can rise to the hard one");
}

/// Says past the test runner's capture that a test is left out. In CI that is a failure.
pub fn skip(reason: &str) {
    let test = std::thread::current().name().unwrap_or("a test").to_owned();
    assert!(
        std::env::var_os("CI").is_none(),
        "{test} may not be skipped in CI: {reason}"
    );
    let _ = writeln!(std::io::stderr(), "\nSKIPPED {test}: {reason}");
}

/// A cgroup for a kernel test. With `None`, the calling test has been reported as skipped.
pub fn privileged() -> Option<cgroup::Cgroup> {
    let cgroup = geteuid()
        .is_root()
        .then(cgroup::Cgroup::new)
        .and_then(Result::ok);
    if cgroup.is_none() {
        skip("it needs root and a writable cgroup v2");
    }
    cgroup
}
