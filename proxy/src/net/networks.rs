//! Says which networks are private, and which of them this host is on.

use std::{io, net::IpAddr, sync::LazyLock};

use if_addrs::IfAddr;
use ipnet::IpNet;

/// The ranges that the internet does not route, and that clusters take their addresses from.
static PRIVATE: LazyLock<[IpNet; 9]> = LazyLock::new(|| {
    [
        "127.0.0.0/8",
        "::1/128",
        "10.0.0.0/8",
        "172.16.0.0/12",
        "192.168.0.0/16",
        "100.64.0.0/10",
        "198.18.0.0/15",
        "240.0.0.0/4",
        "fc00::/7",
    ]
    .map(|network| network.parse().expect("a network"))
});

pub(crate) fn contain(networks: &[IpNet], address: IpAddr) -> bool {
    let address = address.to_canonical();
    networks.iter().any(|network| network.contains(&address))
}

pub(crate) fn is_private(address: IpAddr) -> bool {
    contain(&*PRIVATE, address)
}

/// Loopback, and the private networks of this host's interfaces. A public one has strangers on it,
/// so there only the host's own address counts.
pub(crate) fn of_this_host() -> io::Result<Vec<IpNet>> {
    let networks = if_addrs::get_if_addrs()?.into_iter().map(|interface| {
        let length = match &interface.addr {
            IfAddr::V4(address) => address.prefixlen,
            IfAddr::V6(address) => address.prefixlen,
        };
        let network = IpNet::new(interface.ip(), length).ok();
        let network = network.filter(|_| is_private(interface.ip()));
        network.map_or(interface.ip().into(), |network| network.trunc())
    });
    Ok(networks.chain(PRIVATE[..2].iter().copied()).collect())
}
