//! Attaches the XDP program and keeps its tables current.
//!
//! The program drops unwanted SYNs to the proxy's ports, and counts the packets that workers send.

use std::{
    collections::{HashMap as Table, HashSet},
    net::{IpAddr, SocketAddr},
    os::fd::{AsFd, BorrowedFd, OwnedFd},
};

use anyhow::{Context, Result, bail, ensure};
use aya::{
    Ebpf,
    maps::{
        Array, HashMap, LpmTrie, MapData, PerCpuArray, PerCpuHashMap, PerCpuValues, lpm_trie::Key,
    },
    programs::{ProgramFd, Xdp},
};
use ipnet::IpNet;
use pdproxy_ebpf::{Arrivals, PADDING_BITS, PaddedAddress, TcpEnd, rule};
use tracing::info;

use super::{
    interfaces::Interface,
    object::{program, take_map},
    syscalls::{self, XdpMode},
};
use crate::config::Config;

/// The program stays on the interface until every process that holds this has closed it.
pub(crate) struct XdpLink {
    pub interface: u32,
    pub descriptor: OwnedFd,
}

pub(crate) struct XdpGuard {
    program: ProgramFd,
    link: XdpLink,
    arrivals: PerCpuHashMap<MapData, TcpEnd, Arrivals>,
    counted: HashSet<TcpEnd>,
    guarded: HashMap<MapData, TcpEnd, u32>,
    drops: PerCpuArray<MapData, u64>,
    cpus: usize,
}

fn octets(ip: IpAddr) -> [u8; 16] {
    match ip {
        IpAddr::V4(ip) => ip.to_ipv6_mapped().octets(),
        IpAddr::V6(ip) => ip.octets(),
    }
}

fn padded(ip: IpAddr) -> PaddedAddress {
    let [first, second, third, fourth]: [u32; 4] = bytemuck::cast(octets(ip));
    [0, first, second, third, fourth]
}

fn tcp_end(address: SocketAddr) -> TcpEnd {
    TcpEnd {
        address: bytemuck::cast(octets(address.ip())),
        port: address.port().to_be().into(),
    }
}

/// The addresses on which the proxy listens, with the rule that guards each.
pub(crate) struct GuardedPorts {
    pub discovery: Option<SocketAddr>,
    /// Empty unless there is a SYN rate to enforce.
    pub clients: Vec<SocketAddr>,
}

impl GuardedPorts {
    /// Expands a wildcard to the host's own addresses, so that packets which the node forwards to
    /// its pods are left alone.
    fn on_this_host(&self) -> std::io::Result<Table<TcpEnd, u32>> {
        let own = if_addrs::get_if_addrs()?;
        let mut table = Table::new();
        let discovery = self.discovery.map(|bound| (bound, rule::ALLOW_LIST));
        let clients = self.clients.iter().map(|&bound| (bound, rule::RATE));
        for (bound, rule) in discovery.into_iter().chain(clients) {
            let ips = if bound.ip().is_unspecified() {
                let ips = own.iter().map(if_addrs::Interface::ip);
                ips.filter(|ip| bound.is_ipv6() || ip.is_ipv4()).collect()
            } else {
                vec![bound.ip()]
            };
            for ip in ips {
                table.insert(tcp_end((ip, bound.port()).into()), rule);
            }
        }
        Ok(table)
    }
}

impl XdpGuard {
    /// With a predecessor's link on the same interface, the program is swapped into that link.
    pub(super) fn attach(
        ebpf: &mut Ebpf,
        config: &Config,
        interface: &Interface,
        ports: &GuardedPorts,
        inherited: Option<XdpLink>,
    ) -> Result<Self> {
        let name = &interface.name;
        if let Some(device) = interface.rdma_device().filter(|_| !config.xdp.allow_rdma) {
            bail!(
                "{name} carries RDMA ({device}), and attaching can reset its queues: name another interface, or pass --xdp-allow-rdma"
            );
        }
        let inherited = inherited.filter(|link| link.interface == interface.index);
        ensure!(
            inherited.is_some() || !interface.has_xdp,
            "{name} already has an XDP program, which is left in place"
        );

        let xdp = program::<Xdp>(ebpf, "guard_node")?;
        xdp.load()?;
        let program = xdp.fd()?.try_clone()?;
        let mut allowed: LpmTrie<MapData, PaddedAddress, u8> = take_map(ebpf, "ALLOWED")?;
        for network in &config.workers.discovery_allow {
            let mapping = if let IpNet::V4(_) = network { 96 } else { 0 };
            let length = PADDING_BITS + mapping + u32::from(network.prefix_len());
            allowed.insert(&Key::new(length, padded(network.network())), 1, 0)?;
        }
        let syn_rate = config.xdp.syn_rate;
        let syn_cost = syn_rate.map_or(0, |rate| 1_000_000_000 / u64::from(rate));
        take_map::<Array<MapData, u64>>(ebpf, "SYN_COST")?.set(0, syn_cost, 0)?;
        let mut guarded = take_map(ebpf, "GUARDED")?;
        update_guarded(&mut guarded, ports)?;

        let guard = Self {
            arrivals: take_map(ebpf, "ARRIVALS")?,
            counted: HashSet::new(),
            guarded,
            drops: take_map(ebpf, "DROPS")?,
            cpus: aya::util::nr_cpus().map_err(|(_, error)| error)?,
            link: match inherited {
                Some(link) => link,
                None => link(program.as_fd(), interface)?,
            },
            program,
        };
        guard.install_program()?;
        Ok(guard)
    }

    /// Puts this process's program into the link, in place of a predecessor's or a successor's.
    pub fn install_program(&self) -> Result<()> {
        syscalls::update_link(self.link.descriptor.as_fd(), self.program.as_fd())
            .context("cannot update the XDP link")
    }

    pub fn link(&self) -> &XdpLink {
        &self.link
    }

    /// Updates the guarded addresses, because the host's addresses can change.
    pub fn follow_addresses(&mut self, ports: &GuardedPorts) -> Result<()> {
        update_guarded(&mut self.guarded, ports)
    }

    /// Counts what arrives from these addresses, and no longer from any other.
    pub fn count_from(&mut self, workers: impl Iterator<Item = SocketAddr>) -> Result<()> {
        let wanted: HashSet<_> = workers.map(tcp_end).collect();
        for gone in self.counted.extract_if(|end| !wanted.contains(end)) {
            self.arrivals.remove(&gone)?;
        }
        for new in wanted {
            if !self.counted.contains(&new) {
                let zeros = PerCpuValues::try_from(vec![Arrivals::default(); self.cpus])?;
                self.arrivals.insert(new, zeros, 0)?;
                self.counted.insert(new);
            }
        }
        Ok(())
    }

    pub fn arrivals_from(&self, worker: SocketAddr) -> Option<Arrivals> {
        let per_cpu = self.arrivals.get(&tcp_end(worker), 0).ok()?;
        Some(Arrivals {
            packets: per_cpu.iter().map(|cpu| cpu.packets).sum(),
            bytes: per_cpu.iter().map(|cpu| cpu.bytes).sum(),
        })
    }

    pub fn drops(&self) -> [(&'static str, u64); 2] {
        let count = |rule| {
            self.drops
                .get(&rule, 0)
                .map_or(0, |per_cpu| per_cpu.iter().sum())
        };
        [
            ("discovery_not_allowed", count(rule::ALLOW_LIST)),
            ("syn_rate", count(rule::RATE)),
        ]
    }
}

fn update_guarded(map: &mut HashMap<MapData, TcpEnd, u32>, ports: &GuardedPorts) -> Result<()> {
    let wanted = ports.on_this_host()?;
    let present: Vec<_> = map.keys().collect::<Result<_, _>>()?;
    for gone in present.iter().filter(|end| !wanted.contains_key(end)) {
        map.remove(gone)?;
    }
    for (end, rule) in wanted {
        map.insert(end, rule, 0)?;
    }
    Ok(())
}

/// Tries native mode and then generic mode, because a driver may not support XDP, or not at the
/// interface's MTU.
fn link(program: BorrowedFd<'_>, interface: &Interface) -> Result<XdpLink> {
    let attach = |mode| syscalls::link_xdp(program, interface.index, mode).map(|link| (link, mode));
    let attached = attach(XdpMode::Native).or_else(|_| attach(XdpMode::Generic));
    let (descriptor, mode) =
        attached.with_context(|| format!("cannot attach to {}", interface.name))?;
    let mode = format!("{mode:?}").to_lowercase();
    info!("XDP attached to {} in {mode} mode", interface.name);
    Ok(XdpLink {
        interface: interface.index,
        descriptor,
    })
}
