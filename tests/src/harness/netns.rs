//! Network namespaces made for one test, which stand for separate hosts.

use std::{fs::File, os::fd::AsFd, process::Command};

use rustix::thread::{LinkNameSpaceType, move_into_link_name_space};

pub struct Netns {
    name: String,
}

/// Returns what the shell script prints, and panics if it fails.
fn shell(script: &str) -> String {
    let output = Command::new("sh")
        .args(["-ec", script])
        .output()
        .expect("a shell");
    assert!(
        output.status.success(),
        "{script}: {}",
        String::from_utf8_lossy(&output.stderr)
    );
    String::from_utf8_lossy(&output.stdout).into_owned()
}

impl Netns {
    pub fn create() -> Self {
        let name = format!("pdproxy-test-{:08x}", fastrand::u32(..));
        shell(&format!("ip netns add {name}; ip -n {name} link set lo up"));
        Self { name }
    }

    pub fn run(&self, script: &str) -> String {
        self.inside(|| shell(script))
    }

    pub fn inside<T>(&self, act: impl FnOnce() -> T) -> T {
        let _inside = self.enter();
        act()
    }

    /// A veth pair with jumbo frames, whose ends have the same name on both hosts.
    pub fn cable(&self, other: &Self, interface: &str) {
        self.run(&format!(
            "ip link add {interface} mtu 9000 type veth peer name {interface} mtu 9000 netns {}",
            other.name
        ));
        for host in [self, other] {
            host.run(&format!("ip link set {interface} up"));
        }
    }

    /// Until the guard is dropped, this thread's new sockets, threads and processes are on this host.
    pub fn enter(&self) -> Inside {
        let outside = File::open("/proc/thread-self/ns/net").expect("the thread has a namespace");
        move_to(&File::open(format!("/run/netns/{}", self.name)).expect("the namespace exists"));
        Inside(outside)
    }

    /// The id of the XDP program on an interface, and the mode: 1 is native, 2 generic.
    pub fn xdp_on(&self, interface: &str) -> Option<(u32, u64)> {
        let links: serde_json::Value =
            serde_json::from_str(&self.run(&format!("ip -json link show {interface}"))).ok()?;
        let xdp = &links[0]["xdp"];
        Some((xdp["prog"]["id"].as_u64()? as u32, xdp["mode"].as_u64()?))
    }
}

fn move_to(namespace: &File) {
    move_into_link_name_space(namespace.as_fd(), Some(LinkNameSpaceType::Network))
        .expect("we may change namespace");
}

impl Drop for Netns {
    fn drop(&mut self) {
        let _ = Command::new("ip")
            .args(["netns", "delete", &self.name])
            .status();
    }
}

pub struct Inside(File);

impl Drop for Inside {
    fn drop(&mut self) {
        move_to(&self.0);
    }
}
