//! The node's network interfaces: which carry XDP already, and which carry RDMA.

use std::{
    fs,
    io::{self, Read},
    path::Path,
    time::Duration,
};

use socket2::{Domain, Socket, Type};

pub(crate) struct Interface {
    pub name: String,
    pub index: u32,
    pub has_xdp: bool,
}

const MESSAGE_HEADER: usize = 16;
const LINK_HEADER: usize = 16;
const IFLA_XDP_ATTACHED: u16 = 2;

/// Asks netlink, as nothing else knows about XDP.
pub(crate) fn list() -> io::Result<Vec<Interface>> {
    let mut socket = Socket::new(Domain::from(libc::AF_NETLINK), Type::DGRAM, None)?;
    socket.set_read_timeout(Some(Duration::from_secs(5)))?;
    let mut request = [0; MESSAGE_HEADER + LINK_HEADER];
    request[..4].copy_from_slice(&((MESSAGE_HEADER + LINK_HEADER) as u32).to_ne_bytes());
    request[4..6].copy_from_slice(&libc::RTM_GETLINK.to_ne_bytes());
    request[6..8].copy_from_slice(&((libc::NLM_F_REQUEST | libc::NLM_F_DUMP) as u16).to_ne_bytes());
    socket.send(&request)?;

    let (mut interfaces, mut buffer) = (Vec::new(), vec![0; 64 << 10]);
    loop {
        let received = socket.read(&mut buffer)?;
        let mut rest = &buffer[..received];
        while let Some(&[a, b, c, d, kind_low, kind_high]) = rest.first_chunk() {
            if u16::from_ne_bytes([kind_low, kind_high]) != libc::RTM_NEWLINK {
                return Ok(interfaces);
            }
            let length = (u32::from_ne_bytes([a, b, c, d]) as usize).max(MESSAGE_HEADER);
            interfaces.extend(rest.get(MESSAGE_HEADER..length).and_then(read_link));
            rest = rest.get(length.next_multiple_of(4)..).unwrap_or_default();
        }
    }
}

fn read_link(message: &[u8]) -> Option<Interface> {
    let attributes = message.get(LINK_HEADER..)?;
    let name = attribute(attributes, libc::IFLA_IFNAME)?;
    let attached =
        attribute(attributes, libc::IFLA_XDP).and_then(|xdp| attribute(xdp, IFLA_XDP_ATTACHED));
    Some(Interface {
        name: String::from_utf8_lossy(name)
            .trim_end_matches('\0')
            .to_owned(),
        index: u32::from_ne_bytes(*message[4..].first_chunk()?),
        has_xdp: attached.is_some_and(|mode| mode != [0]),
    })
}

fn attribute(mut attributes: &[u8], wanted: u16) -> Option<&[u8]> {
    loop {
        let &[a, b, c, d] = attributes.first_chunk()?;
        let length = usize::from(u16::from_ne_bytes([a, b])).max(4);
        if u16::from_ne_bytes([c, d]) & libc::NLA_TYPE_MASK as u16 == wanted {
            return attributes.get(4..length);
        }
        attributes = attributes.get(length.next_multiple_of(4)..)?;
    }
}

impl Interface {
    /// The InfiniBand device on this interface or on one beneath it, as under a bond or a VLAN.
    pub fn rdma_device(&self) -> Option<String> {
        rdma_device(Path::new("/sys/class"), &self.name, 0)
    }
}

fn rdma_device(class: &Path, interface: &str, depth: u8) -> Option<String> {
    // The kernel stacks interfaces no deeper.
    const MAX_DEPTH: u8 = 8;
    let folder = class.join("net").join(interface);
    // Soft RoCE has no PCI device to be listed under, and names its interface instead.
    let is_parent_of = |device: &String| {
        let parent = fs::read_to_string(class.join("infiniband").join(device).join("parent"));
        parent.is_ok_and(|name| name.trim() == interface)
    };
    let lower = |entry: String| {
        rdma_device(
            class,
            entry.strip_prefix("lower_").filter(|_| depth < MAX_DEPTH)?,
            depth + 1,
        )
    };
    names_in(&folder.join("device/infiniband"))
        .next()
        .or_else(|| names_in(&class.join("infiniband")).find(is_parent_of))
        .or_else(|| names_in(&folder).find_map(lower))
}

fn names_in(folder: &Path) -> impl Iterator<Item = String> + use<> {
    let entries = fs::read_dir(folder).into_iter().flatten().flatten();
    entries.map(|entry| entry.file_name().to_string_lossy().into_owned())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn rdma_is_found_under_a_vlan_on_a_bond_and_as_soft_roce() {
        let class = tempfile::tempdir().unwrap();
        for folder in [
            "net/eth0/device",
            "net/eth0/upper_bond0",
            "net/eth1/device/infiniband/mlx5_1",
            "net/bond0/lower_eth0",
            "net/bond0/lower_eth1",
            "net/bond0.7/lower_bond0",
            "net/eth2",
            "infiniband/rxe0",
        ] {
            fs::create_dir_all(class.path().join(folder)).unwrap();
        }
        fs::write(class.path().join("infiniband/rxe0/parent"), "eth2\n").unwrap();
        let found =
            ["eth0", "eth1", "bond0.7", "eth2"].map(|name| rdma_device(class.path(), name, 0));
        assert_eq!(
            found.each_ref().map(Option::as_deref),
            [None, Some("mlx5_1"), Some("mlx5_1"), Some("rxe0")]
        );
    }
}
