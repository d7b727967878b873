//! Lists the node's network interfaces, and finds which have an XDP program or carry RDMA.
//!
//! pdproxy checks both before it attaches XDP, because it must not replace another program or
//! reset the queues that KV transfers use.

use std::{
    fs,
    io::{self, ErrorKind, Read},
    path::Path,
    time::Duration,
};

use backon::{BlockingRetryable, ConstantBuilder};
use netlink_packet_core::{
    DecodeError, Emitable, NLM_F_DUMP, NLM_F_DUMP_INTR, NLM_F_REQUEST, NetlinkDeserializable,
    NetlinkHeader, NetlinkMessage, NetlinkPayload, NlasIterator, Parseable,
};
use netlink_packet_route::{
    RouteNetlinkMessage,
    link::{LinkHeader, LinkMessage, LinkXdp, XdpAttached},
};
use socket2::{Domain, Socket, Type};

const READ_TIMEOUT: Duration = Duration::from_secs(5);
/// The kernel interrupts a dump if an interface comes or goes meanwhile, as when a pod starts.
const RETRIES: ConstantBuilder = ConstantBuilder::new()
    .with_delay(Duration::from_millis(20))
    .with_max_times(10);

pub(crate) struct Interface {
    pub name: String,
    pub index: u32,
    pub has_xdp: bool,
}

/// Returns every interface or an error, never a part of the list. Only netlink reports XDP.
pub(crate) fn list() -> io::Result<Vec<Interface>> {
    read_complete_dump(request_dump)
}

/// Each dump has a new socket, so that nothing is left over from an interrupted one.
fn request_dump() -> io::Result<Socket> {
    let socket = Socket::new(Domain::from(libc::AF_NETLINK), Type::DGRAM, None)?;
    socket.set_read_timeout(Some(READ_TIMEOUT))?;
    let request = RouteNetlinkMessage::GetLink(LinkMessage::default());
    socket.send(&encode(request.into(), NLM_F_REQUEST | NLM_F_DUMP))?;
    Ok(socket)
}

fn encode(payload: NetlinkPayload<RouteNetlinkMessage>, flags: u16) -> Vec<u8> {
    let mut message = NetlinkMessage::new(NetlinkHeader::default(), payload);
    message.header.flags = flags;
    message.finalize();
    let mut bytes = vec![0; message.buffer_len()];
    message.serialize(&mut bytes);
    bytes
}

fn read_complete_dump<R: Read>(
    mut request: impl FnMut() -> io::Result<R>,
) -> io::Result<Vec<Interface>> {
    (|| read_dump(request()?))
        .retry(RETRIES)
        .sleep(std::thread::sleep)
        .when(|error| error.kind() == ErrorKind::Interrupted)
        .call()
}

fn read_dump(mut socket: impl Read) -> io::Result<Vec<Interface>> {
    let (mut interfaces, mut buffer) = (Vec::new(), vec![0; 64 << 10]);
    loop {
        let received = socket.read(&mut buffer)?;
        if received == 0 {
            return Err(ErrorKind::UnexpectedEof.into());
        }
        let mut rest = &buffer[..received];
        while !rest.is_empty() {
            let message = NetlinkMessage::deserialize(rest).map_err(io::Error::other)?;
            if message.header.flags & NLM_F_DUMP_INTR != 0 {
                let problem = "the interfaces kept changing while they were listed";
                return Err(io::Error::new(ErrorKind::Interrupted, problem));
            }
            match message.payload {
                NetlinkPayload::InnerMessage(interface) => interfaces.push(interface),
                NetlinkPayload::Noop => {}
                NetlinkPayload::Done(done) if done.code == 0 => return Ok(interfaces),
                NetlinkPayload::Done(done) => {
                    return Err(io::Error::from_raw_os_error(done.code.saturating_abs()));
                }
                NetlinkPayload::Error(error) => return Err(error.to_io()),
                _ => return Err(io::Error::other("netlink lost a part of the list")),
            }
            let length = (message.header.length as usize).next_multiple_of(4);
            rest = rest.get(length..).unwrap_or_default();
        }
    }
}

/// Parses only the attributes that are needed. `LinkMessage` parses them all, so one that it cannot
/// read, such as an alias that is not UTF-8, would fail the whole list.
impl NetlinkDeserializable for Interface {
    type Error = DecodeError;

    fn deserialize(_: &NetlinkHeader, payload: &[u8]) -> Result<Self, DecodeError> {
        let link = LinkHeader::parse(payload)?;
        let mut interface = Self {
            name: String::new(),
            index: link.index,
            has_xdp: false,
        };
        for attribute in NlasIterator::new(&payload[link.buffer_len()..]) {
            let attribute = attribute?;
            match attribute.kind() {
                libc::IFLA_IFNAME => {
                    let name = String::from_utf8_lossy(attribute.value());
                    interface.name = name.trim_end_matches('\0').to_owned();
                }
                libc::IFLA_XDP => {
                    for nested in NlasIterator::new(attribute.value()) {
                        if let LinkXdp::Attached(mode) = LinkXdp::parse(&nested?)? {
                            interface.has_xdp = mode != XdpAttached::None;
                        }
                    }
                }
                _ => {}
            }
        }
        Ok(interface)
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
        let lower = entry.strip_prefix("lower_").filter(|_| depth < MAX_DEPTH)?;
        rdma_device(class, lower, depth + 1)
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
    use netlink_packet_core::{DoneMessage, ErrorMessage};
    use netlink_packet_route::link::LinkAttribute;

    use super::*;

    fn link(name: &str, xdp: XdpAttached, flags: u16) -> Vec<u8> {
        let mut link = LinkMessage::default();
        link.attributes = vec![
            LinkAttribute::IfName(name.to_owned()),
            LinkAttribute::Xdp(vec![LinkXdp::Attached(xdp)]),
        ];
        encode(RouteNetlinkMessage::NewLink(link).into(), flags)
    }

    fn done(code: i32, flags: u16) -> Vec<u8> {
        let mut done = DoneMessage::default();
        done.code = code;
        encode(NetlinkPayload::Done(done), flags)
    }

    #[test]
    fn a_dump_that_fails_part_way_is_an_error() {
        let mut error = ErrorMessage::default();
        error.code = (-libc::ENOBUFS).try_into().ok();
        let first = link("eth0", XdpAttached::None, 0);
        for (ending, code) in [
            (encode(NetlinkPayload::Error(error), 0), Some(libc::ENOBUFS)),
            (done(-libc::EMSGSIZE, 0), Some(libc::EMSGSIZE)),
            (first[..first.len() - 4].to_vec(), None),
            (Vec::new(), None),
        ] {
            let dump = [&first[..], &ending].concat();
            let error = read_complete_dump(|| Ok(&dump[..])).err().unwrap();
            assert_eq!(error.raw_os_error(), code);
        }
    }

    #[test]
    fn an_interrupted_dump_is_asked_for_again_a_bounded_number_of_times() {
        let eth0 = |flags| link("eth0", XdpAttached::None, flags);
        let dumps = [
            [eth0(NLM_F_DUMP_INTR), done(0, 0)].concat(),
            [eth0(0), done(0, NLM_F_DUMP_INTR)].concat(),
            [eth0(0), link("eth1", XdpAttached::Driver, 0), done(0, 0)].concat(),
        ];
        let mut answers = dumps.iter();
        let listed = read_complete_dump(|| Ok(&answers.next().unwrap()[..])).unwrap();
        let listed: Vec<_> = listed.iter().map(|one| (&*one.name, one.has_xdp)).collect();
        assert_eq!(listed, [("eth0", false), ("eth1", true)]);

        let error = read_complete_dump(|| Ok(&dumps[0][..])).err().unwrap();
        assert_eq!(error.kind(), ErrorKind::Interrupted);
    }

    #[test]
    fn the_kernels_list_has_loopback() {
        let listed = list().unwrap();
        assert!(listed.iter().any(|one| one.name == "lo" && one.index == 1));
    }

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
