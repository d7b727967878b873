//! Counts the traffic of the proxy's own upstream sockets, by worker. Both programs only observe.
//!
//! `sock_ops` is silent on a connection that only receives, and reports once per round trip at
//! best. So bytes come from the sequence numbers that a socket filter sees arriving, and `sock_ops`
//! adds what only the sender knows: segments sent, retransmits and round-trip time.

use aya_ebpf::{
    EbpfContext,
    bindings::{
        BPF_F_NO_PREALLOC, BPF_SOCK_OPS_RETRANS_CB, BPF_SOCK_OPS_RETRANS_CB_FLAG,
        BPF_SOCK_OPS_RTT_CB, BPF_SOCK_OPS_RTT_CB_FLAG, BPF_SOCK_OPS_STATE_CB,
        BPF_SOCK_OPS_STATE_CB_FLAG, BPF_SOCK_OPS_TCP_CONNECT_CB, BPF_TCP_FIN_WAIT1,
        BPF_TCP_LAST_ACK,
    },
    helpers::{bpf_get_socket_cookie, bpf_skb_load_bytes},
    macros::{map, sock_ops, socket_filter},
    maps::{Array, HashMap},
    programs::{SkBuffContext, SockOpsContext},
};
use pdproxy_ebpf::{MAX_SOCKETS, MAX_WORKERS, SocketProgress, WorkerTraffic};

use crate::{atomic, load};

/// The proxy's upstream sockets by cookie. A socket that is not in here is left alone.
#[map]
static SOCKETS: HashMap<u64, SocketProgress> =
    HashMap::with_max_entries(MAX_SOCKETS, BPF_F_NO_PREALLOC);

#[map]
pub static WORKERS: Array<WorkerTraffic> = Array::with_max_entries(MAX_WORKERS, 0);

const FIN: u8 = 0x01;
const SYN: u8 = 0x02;
const RST: u8 = 0x04;
const ACK: u8 = 0x10;

#[repr(C)]
#[derive(Clone, Copy)]
struct TcpHeader {
    ports: u32,
    sequence: u32,
    acknowledgement: u32,
    data_offset: u8,
    flags: u8,
    window: u16,
}

#[inline(always)]
pub fn find(ctx: &impl EbpfContext) -> Option<(*mut SocketProgress, *mut WorkerTraffic)> {
    // SAFETY: the helper takes the context of either program type.
    let cookie = unsafe { bpf_get_socket_cookie(ctx.as_ptr()) };
    let socket = SOCKETS.get_ptr_mut(cookie)?;
    // SAFETY: the pointer comes from a map lookup.
    let worker = WORKERS.get_ptr_mut(unsafe { (*socket).worker })?;
    Some((socket, worker))
}

#[socket_filter]
fn count_arrivals(ctx: SkBuffContext) -> i64 {
    count_segment(&ctx);
    // A filter returns how many bytes to keep.
    i64::from(ctx.len())
}

#[inline(always)]
fn count_segment(ctx: &SkBuffContext) -> Option<()> {
    let (socket, worker) = find(ctx)?;
    // On a TCP socket the packet starts at the TCP header, for IPv4 and IPv6 alike.
    // SAFETY: the kernel made the context, and any bytes make a header.
    let tcp: TcpHeader =
        unsafe { load::with(|buffer, size| bpf_skb_load_bytes(ctx.as_ptr(), 0, buffer, size))? };
    if tcp.flags & (ACK | RST) != ACK {
        return None;
    }
    let sequence = u32::from_be(tcp.sequence);
    let acknowledged = u32::from_be(tcp.acknowledgement);
    let payload = ctx.len().checked_sub(u32::from(tcp.data_offset >> 4) * 4)?;

    // SAFETY: `socket` and `worker` come from map lookups, and the kernel made the context.
    unsafe {
        if (*socket).synchronized == 0 {
            if tcp.flags & SYN != 0 {
                (*socket).received_to = sequence.wrapping_add(1);
                (*socket).acknowledged_to = acknowledged;
                (*socket).synchronized = 1;
            }
            return None;
        }
        if payload > 0 || tcp.flags & FIN != 0 {
            let end = sequence.wrapping_add(payload);
            let fresh = atomic::advance(&raw mut (*socket).received_to, end);
            atomic::add(&raw mut (*worker).rx_bytes, fresh.into());
            // One packet may hold several segments that the kernel or the NIC has merged. In a
            // branch of its own, LLVM would fold the two additions into one at a variable offset,
            // which old verifiers refuse without CAP_PERFMON.
            let segments = (*ctx.skb.skb).gso_segs.max(1).min(payload);
            atomic::add(&raw mut (*worker).rx_segments, segments.into());
        }
        let acknowledged = acknowledged.wrapping_sub((*socket).closing);
        let delivered = atomic::advance(&raw mut (*socket).acknowledged_to, acknowledged);
        if delivered > 0 {
            atomic::add(&raw mut (*worker).tx_bytes, delivered.into());
        }
    }
    Some(())
}

#[sock_ops]
fn watch_sender(ctx: SockOpsContext) -> u32 {
    record_event(&ctx);
    // 1 leaves the kernel's decision as it is.
    1
}

#[inline(always)]
fn record_event(ctx: &SockOpsContext) -> Option<()> {
    let op = ctx.op();
    if !matches!(
        op,
        BPF_SOCK_OPS_TCP_CONNECT_CB
            | BPF_SOCK_OPS_RTT_CB
            | BPF_SOCK_OPS_RETRANS_CB
            | BPF_SOCK_OPS_STATE_CB
    ) {
        return None;
    }
    let (socket, worker) = find(ctx)?;
    if op == BPF_SOCK_OPS_TCP_CONNECT_CB {
        let wanted =
            BPF_SOCK_OPS_RTT_CB_FLAG | BPF_SOCK_OPS_RETRANS_CB_FLAG | BPF_SOCK_OPS_STATE_CB_FLAG;
        // Another program in the cgroup may have asked for callbacks of its own.
        return ctx.set_cb_flags((ctx.cb_flags() | wanted) as i32).ok();
    }

    // SAFETY: `socket` and `worker` come from map lookups, and the kernel made the context.
    unsafe {
        let sent = atomic::advance(&raw mut (*socket).tx_segments, (*ctx.ops).data_segs_out);
        atomic::add(&raw mut (*worker).tx_segments, sent.into());
        // The kernel keeps eight times the smoothed value, and 0 before the first sample.
        let rtt = (*ctx.ops).srtt_us;
        if rtt != 0 {
            (*worker).rtt_micros = u64::from(rtt >> 3).max(1);
        }
        // The second argument is a count of segments in one callback, the new state in the other.
        let (second, third) = (ctx.arg(1), ctx.arg(2));
        if op == BPF_SOCK_OPS_RETRANS_CB && third == 0 {
            atomic::add(&raw mut (*worker).retransmits, second.into());
        }
        if op == BPF_SOCK_OPS_STATE_CB && matches!(second, BPF_TCP_FIN_WAIT1 | BPF_TCP_LAST_ACK) {
            (*socket).closing = 1;
        }
    }
    Some(())
}
