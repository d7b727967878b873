//! A proxy under measurement: alone on one core, with fresh workers on the other.

use std::{path::PathBuf, process::Command};

use crate::{
    harness::{Layout, Ports, Proxy, cgroup::Cgroup},
    sim::{Mode, Sim},
};

#[derive(Clone)]
pub struct Subject {
    pub name: &'static str,
    pub program: PathBuf,
    pub flags: &'static str,
    pub core: usize,
}

pub struct Running {
    pub proxy: Proxy,
    pub workers: Vec<Sim>,
    pub cgroup: Option<Cgroup>,
}

impl Subject {
    pub fn spawn(&self, cgroup: Option<&Cgroup>, ports: Ports, flags: &str) -> Proxy {
        let mut command = cgroup.map_or_else(
            || Command::new("taskset"),
            |cgroup| cgroup.command("taskset"),
        );
        command
            .args(["--cpu-list", &self.core.to_string()])
            .arg(&self.program);
        Proxy::spawn(
            command,
            ports,
            &format!("--log-level error {} {flags}", self.flags),
        )
    }

    pub async fn start(&self, mode: Mode, decode_flags: &str) -> Running {
        let cgroup = Cgroup::new().ok();
        let proxy = self.spawn(cgroup.as_ref(), Ports::free(), "");
        let (mut workers, decode) = Layout::new(mode, &[""], &[decode_flags])
            .without_records()
            .start(proxy.ports);
        workers.extend(decode);
        proxy.until_all_healthy().await;
        Running {
            proxy,
            workers,
            cgroup,
        }
    }
}

impl Running {
    /// Requests whose KV really went from prefill to decode.
    pub fn transfers(&self) -> u64 {
        self.workers
            .iter()
            .map(|sim| sim.observed().transfers.get())
            .sum()
    }
}
