//! `pdproxy doctor` checks whether this node can run the proxy, and says how to fix each problem.
//! It attaches no program, so it is safe to run beside a proxy that is serving.

use std::{fs::File, path::Path, process::ExitCode};

use aya::util::KernelVersion;
use rustix::{
    process::{Resource, getrlimit},
    thread::{CapabilitySet, capabilities},
};

use super::port_ranges;
use crate::{
    cluster::takeover,
    config::Config,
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
        println!(
            "{:<5} {subject:<16} {found}",
            if fix.is_some() { "MISS" } else { "ok" }
        );
        if let Some(fix) = fix {
            println!("{:<22} fix: {fix}", "");
            self.has_problems = true;
        }
    }

    /// Reports a risk that does not stop the proxy from starting, and so does not fail the check.
    fn warn(&self, subject: &str, risk: &str, fix: &str) {
        println!("warn  {subject:<16} {risk}\n{:<22} fix: {fix}", "");
    }

    fn check(&mut self, subject: &str, result: Result<String, String>, fix: &str) {
        match result {
            Ok(found) => self.line(subject, &found, None),
            Err(found) => self.line(subject, &found, Some(fix)),
        }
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
    report.line(
        "open files",
        &format!("up to {files}"),
        (files < ENOUGH_FILES).then_some(&fix),
    );
    check_ports(&mut report, config);
    check_interfaces(&mut report, config);
    if report.has_problems {
        ExitCode::FAILURE
    } else {
        ExitCode::SUCCESS
    }
}

fn check_kernel(report: &mut Findings) {
    let release = rustix::system::uname()
        .release()
        .to_string_lossy()
        .into_owned();
    let is_recent =
        KernelVersion::current().is_ok_and(|version| version >= KernelVersion::new(5, 18, 0));
    let fix =
        "all programs need 5.18, or a distribution's backports; the proxy serves without them";
    report.line("kernel", &release, (!is_recent).then_some(fix));

    let has_btf = Path::new("/sys/kernel/btf/vmlinux").exists();
    report.line(
        "BTF",
        if has_btf {
            "present"
        } else {
            "absent, and not needed"
        },
        None,
    );

    let effective = capabilities(None).map_or(CapabilitySet::empty(), |sets| sets.effective);
    for (name, capability) in [
        ("CAP_BPF", CapabilitySet::BPF),
        ("CAP_NET_ADMIN", CapabilitySet::NET_ADMIN),
    ] {
        let held = effective.contains(capability);
        report.line(
            name,
            if held { "held" } else { "not held" },
            (!held).then_some(CAPABILITY_FIX),
        );
    }

    let cgroup = cgroup::own_directory()
        .and_then(|path| Ok(File::open(&path).map(|_| path.display().to_string())?));
    let fix =
        "mount cgroup2 (read-only will do); without it there are no retransmit and RTT series";
    report.check("cgroup v2", cgroup.map_err(|error| error.to_string()), fix);
}

fn check_programs(report: &mut Findings) {
    let fix = "see the kernel and the capabilities above; a seccomp profile must also allow bpf()";
    match kernel::trial_load() {
        Err(error) => report.line("eBPF programs", &kernel::explain(&error), Some(fix)),
        Ok(programs) => {
            for (name, result) in programs {
                report.check(
                    name,
                    result
                        .map(|()| "loads".into())
                        .map_err(|error| kernel::explain(&error)),
                    fix,
                );
            }
        }
    }
}

fn check_ports(report: &mut Findings, config: &Config) {
    let clients = config.serving.client_address();
    let is_ours = clients.resolve().is_ok_and(takeover::has_owner);
    let serving = &config.serving;
    let extra = [
        ("client port", "--also-listen", &serving.also_listen),
        (
            "metrics port",
            "--prometheus-also-listen",
            &serving.prometheus_also_listen,
        ),
    ];
    let extra = extra.into_iter().flat_map(|(subject, flag, addresses)| {
        addresses
            .iter()
            .map(move |address| (subject, flag, Some(address.clone())))
    });
    let main = [
        ("client port", "--port", Some(clients)),
        (
            "discovery port",
            "--vllm-discovery-address",
            config.workers.vllm_discovery_address.clone(),
        ),
        (
            "metrics port",
            "--prometheus-port",
            Some(config.serving.metrics_address()),
        ),
    ];
    for (subject, flag, address) in main.into_iter().chain(extra) {
        let Some(address) = address else { continue };
        let result = match Port::claim(subject, &address, &[]) {
            Ok(_) => Ok(format!("{address} is free")),
            Err(error) if is_ours && error.to_string().ends_with(PORT_IN_USE) => Ok(format!(
                "{address} is in use, perhaps by the pdproxy that runs here: replace it with --takeover"
            )),
            Err(error) => Err(format!("{error:#}")),
        };
        report.check(
            subject,
            result,
            &format!("stop what listens there, or change {flag}"),
        );
        let Ok(port) = address.resolve().map(|address| address.port()) else {
            continue;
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
    }
}

fn check_interfaces(report: &mut Findings, config: &Config) {
    let all = match interfaces::list() {
        Ok(all) => all,
        Err(error) => {
            return report.line(
                "interfaces",
                &error.to_string(),
                Some("allow netlink sockets"),
            );
        }
    };
    let wanted = config.xdp.interface.as_ref();
    let is_ours = config
        .serving
        .client_address()
        .resolve()
        .is_ok_and(takeover::has_owner);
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
        report.line(
            &interface.name,
            &format!("{rdma}, {xdp}"),
            (is_refused && wanted == Some(&interface.name)).then_some(fix),
        );
    }
    if let Some(name) = wanted.filter(|&name| all.iter().all(|interface| interface.name != *name)) {
        report.line(
            name,
            "no such interface",
            Some("name one of those above in --xdp-interface"),
        );
    }
}
