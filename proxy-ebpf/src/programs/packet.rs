//! Finds the TCP header in an Ethernet frame. Anything else, or anything cut short, is `None`.
//!
//! Bytes are copied by a helper rather than read in place. That covers frames in several buffers,
//! and the verifier allows a variable offset into a packet only with CAP_PERFMON.

use aya_ebpf::{helpers::bpf_xdp_load_bytes, programs::XdpContext};
use pdproxy_ebpf::TcpEnd;

use crate::load;

const IPV4: u16 = 0x0800;
const IPV6: u16 = 0x86dd;
const VLAN: u16 = 0x8100;
const SERVICE_VLAN: u16 = 0x88a8;
const TCP: u8 = 6;

pub struct Segment {
    pub source: TcpEnd,
    pub destination: TcpEnd,
    pub flags: u8,
}

/// The frame's type with the next 20 bytes, which are IPv4's header or the start of another.
#[repr(C, packed)]
#[derive(Clone, Copy)]
struct Network {
    ether_type: u16,
    version_and_length: u8,
    _unread: [u8; 5],
    /// In IPv6, the next header's type and the hop limit.
    fragment: [u8; 2],
    _time_to_live: u8,
    protocol: u8,
    _checksum: u16,
    source: u32,
    destination: u32,
}

#[repr(C)]
#[derive(Clone, Copy)]
struct Tcp {
    source: u16,
    destination: u16,
    _unread: [u8; 9],
    flags: u8,
    _rest: [u8; 6],
}

/// `T` must be valid with any bytes in it.
#[inline(always)]
fn load<T: Copy>(ctx: &XdpContext, offset: u32) -> Option<T> {
    // SAFETY: the kernel made the context, and only plain integers are loaded.
    unsafe { load::with(|buffer, size| bpf_xdp_load_bytes(ctx.ctx, offset, buffer, size)) }
}

#[inline(always)]
pub fn tcp_segment(ctx: &XdpContext) -> Option<Segment> {
    let mut at = 12;
    let mut network: Network = load(ctx, at)?;
    for _ in 0..2 {
        if matches!(u16::from_be(network.ether_type), VLAN | SERVICE_VLAN) {
            at += 4;
            network = load(ctx, at)?;
        }
    }
    at += 2;

    let ([source, destination], header_length) =
        match (u16::from_be(network.ether_type), network.version_and_length) {
            // Fragments pass uncounted: only the first has ports, and it may not have all of TCP's header.
            (IPV4, 0x45..=0x4f)
                if network.protocol == TCP
                    && u16::from_be_bytes(network.fragment) & 0x3fff == 0 =>
            {
                let mapped =
                    |address| [0, u64::from(address) << 32 | u64::from(0xffff_u32.to_be())];
                (
                    [mapped(network.source), mapped(network.destination)],
                    u32::from(network.version_and_length & 0xf) * 4,
                )
            }
            (IPV6, 0x60..=0x6f) if network.fragment[0] == TCP => {
                (load::<[[u64; 2]; 2]>(ctx, at + 8)?, 40)
            }
            _ => return None,
        };
    let tcp: Tcp = load(ctx, at + header_length)?;
    Some(Segment {
        source: TcpEnd {
            address: source,
            port: tcp.source.into(),
        },
        destination: TcpEnd {
            address: destination,
            port: tcp.destination.into(),
        },
        flags: tcp.flags,
    })
}
