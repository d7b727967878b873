//! `pdproxy doctor` checks whether this node can run the proxy, and says how to fix each problem.
//! It attaches no program, so it is safe to run beside a proxy that is serving.

use std::{fs::File, path::Path, process::ExitCode};

use aya::util::KernelVersion;
use rustix::{
    process::{Resource, getrlimit},
    thread::{CapabilitySet, capabilities},
};

use super::{exit_code, port_ranges};
use crate::{
    cluster::takeover,
    config::{Config, ListenAddress},
    kernel::{self, cgroup, interfaces},
    listen::{PORT_IN_USE, Port},
};

/// Two descriptors for each of the default 32,768 concurrent requests.
const ENOUGH_FILES: u64 = 65_536;
const CAPABILITY_FIX: &str = "add BPF and NET_ADMIN to the container's capabilities, or run `setcap cap_bpf,cap_net_admin+ep` on the binary";

#[derive(Default)]
struct Findings {
    has_problems: bool,
}

impl Findings {
    fn line(&mut self, subject: &str, found: &str, fix: Option<&str>) {
        let verdict = if fix.is_some() { "MISS" } else { "ok" };
        println!("{verdict:<5} {subject:<16} {found}");
        if let Some(fix) = fix {
            println!("{:<22} fix: {fix}", "");
            self.has_problems = true;
        }
    }

    /// Reports a risk that does not stop the proxy from starting, and so does not fail the check.
    fn warn(&self, subject: &str, risk: &str, fix: &str) {
        println!("warn  {subject:<16} {risk}\n{:<22} fix: {fix}", "");
    }
}

/// Takes the flags that the proxy would be started with.
pub(crate) fn run(config: &Config) -> ExitCode {
    let mut report = Findings::default();
    check_kernel(&mut report);
    check_programs(&mut report);
    let files = getrlimit(Resource::Nofile).maximum.unwrap_or(u64::MAX);
    let fix = format!(
        "raise the hard limit to {ENOUGH_FILES} (LimitNOFILE=, or ulimit -Hn): each stream takes two"
    );
    let found = format!("up to {files}");
    report.line("open files", &found, (files < ENOUGH_FILES).then_some(&fix));
    let clients = config.serving.client_address().resolve();
    let is_ours = clients.is_ok_and(takeover::has_owner);
    check_ports(&mut report, config, is_ours);
    check_interfaces(&mut report, config, is_ours);
    exit_code(!report.has_problems)
}

fn check_kernel(report: &mut Findings) {
    let system = rustix::system::uname();
    let release = system.release().to_string_lossy();
    let is_recent =
        KernelVersion::current().is_ok_and(|version| version >= KernelVersion::new(5, 18, 0));
    let fix =
        "all programs need 5.18, or a distribution's backports; the proxy serves without them";
    report.line("kernel", &release, (!is_recent).then_some(fix));

    if Path::new("/sys/kernel/btf/vmlinux").exists() {
        report.line("BTF", "present", None);
    } else {
        report.line("BTF", "absent, and not needed", None);
    }

    let effective = capabilities(None).map_or(CapabilitySet::empty(), |sets| sets.effective);
    for (name, capability) in [
        ("CAP_BPF", CapabilitySet::BPF),
        ("CAP_NET_ADMIN", CapabilitySet::NET_ADMIN),
    ] {
        if effective.contains(capability) {
            report.line(name, "held", None);
        } else {
            report.line(name, "not held", Some(CAPABILITY_FIX));
        }
    }

    let cgroup = cgroup::own_directory()
        .and_then(|path| Ok(File::open(&path).map(|_| path.display().to_string())?));
    let fix =
        "mount cgroup2 (read-only will do); without it there are no retransmit and RTT series";
    match cgroup {
        Ok(path) => report.line("cgroup v2", &path, None),
        Err(error) => report.line("cgroup v2", &error.to_string(), Some(fix)),
    }
}

fn check_programs(report: &mut Findings) {
    let fix = "see the kernel and the capabilities above; a seccomp profile must also allow bpf()";
    match kernel::trial_load() {
        Err(error) => report.line("eBPF programs", &kernel::explain(&error), Some(fix)),
        Ok(programs) => {
            for (name, result) in programs {
                match result {
                    Ok(()) => report.line(name, "loads", None),
                    Err(error) => report.line(name, &kernel::explain(&error), Some(fix)),
                }
            }
        }
    }
}

/// `is_ours` says that a pdproxy holds the client address.
fn check_ports(report: &mut Findings, config: &Config, is_ours: bool) {
    let mut check = |subject, flag: &str, address: &ListenAddress| {
        let fix = format!("stop what listens there, or change {flag}");
        match Port::claim(subject, address, &[]) {
            Ok(_) => report.line(subject, &format!("{address} is free"), None),
            Err(error) if is_ours && error.to_string().ends_with(PORT_IN_USE) => {
                let found = format!(
                    "{address} is in use, perhaps by the pdproxy that runs here: replace it with --takeover"
                );
                report.line(subject, &found, None);
            }
            Err(error) => report.line(subject, &format!("{error:#}"), Some(&fix)),
        }
        let Ok(port) = address.resolve().map(|address| address.port()) else {
            return;
        };
        if config.kubernetes.is_used() && port_ranges::NODE_PORTS.contains(&port) {
            report.warn(
                subject,
                &format!("{port} is in the default range of NodePorts, so a Service could capture its traffic"),
                &format!("give {flag} a port below {}", port_ranges::NODE_PORTS.start()),
            );
        }
        if port_ranges::is_ephemeral(port) {
            report.warn(
                subject,
                &format!("{port} is an ephemeral port, so an outgoing connection could take it first"),
                &format!("give {flag} a port outside net.ipv4.ip_local_port_range, or add this one to net.ipv4.ip_local_reserved_ports"),
            );
        }
    };
    let serving = &config.serving;
    let metrics = serving.metrics_address();
    check("client port", "--port", &serving.client_address());
    if let Some(address) = &config.workers.vllm_discovery_address {
        check("discovery port", "--vllm-discovery-address", address);
    }
    check("metrics port", "--prometheus-port", &metrics);
    for address in &serving.also_listen {
        check("client port", "--also-listen", address);
    }
    for address in &serving.prometheus_also_listen {
        check("metrics port", "--prometheus-also-listen", address);
    }
}

fn check_interfaces(report: &mut Findings, config: &Config, is_ours: bool) {
    let fix = "allow netlink sockets";
    let all = match interfaces::list() {
        Ok(all) => all,
        Err(error) => return report.line("interfaces", &error.to_string(), Some(fix)),
    };
    let wanted = config.xdp.interface.as_ref();
    for interface in &all {
        let rdma = interface.rdma_device();
        let is_refused =
            (rdma.is_some() && !config.xdp.allow_rdma) || (interface.has_xdp && !is_ours);
        let rdma = rdma.map_or("no RDMA".to_owned(), |device| format!("RDMA ({device})"));
        let xdp = match (interface.has_xdp, is_ours) {
            (true, true) => "has an XDP program, which only a takeover of its owner can replace",
            (true, false) => "has an XDP program",
            (false, _) => "no XDP program",
        };
        let fix = "name an interface with neither in --xdp-interface";
        let fix = (is_refused && wanted == Some(&interface.name)).then_some(fix);
        report.line(&interface.name, &format!("{rdma}, {xdp}"), fix);
    }
    if let Some(name) = wanted.filter(|&name| all.iter().all(|interface| interface.name != *name)) {
        let fix = "name one of those above in --xdp-interface";
        report.line(name, "no such interface", Some(fix));
    }
}
