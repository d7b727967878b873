//! On an interface: counts what arrives from each worker, and drops unwanted attempts to connect to
//! the proxy. It drops nothing but bare SYNs for the proxy's own ports, and changes no packet.

use aya_ebpf::{
    bindings::{
        BPF_F_NO_PREALLOC,
        xdp_action::{XDP_DROP, XDP_PASS},
    },
    helpers::{bpf_ktime_get_ns, bpf_xdp_get_buff_len},
    macros::{map, xdp},
    maps::{Array, HashMap, LpmTrie, LruHashMap, PerCpuArray, PerCpuHashMap, lpm_trie::Key},
    programs::XdpContext,
};
use pdproxy_ebpf::{
    Arrivals, MAX_ALLOWED, MAX_GUARDED, MAX_SOURCES, MAX_WORKERS, PADDING_BITS, PaddedAddress,
    TcpEnd, rule,
};

use crate::packet::{Segment, tcp_segment};

/// By worker's HTTP address. User space adds and removes the entries.
#[map]
static ARRIVALS: PerCpuHashMap<TcpEnd, Arrivals> =
    PerCpuHashMap::with_max_entries(MAX_WORKERS, BPF_F_NO_PREALLOC);

/// The proxy's ports on each of the host's addresses, with the rule for each.
#[map]
static GUARDED: HashMap<TcpEnd, u32> = HashMap::with_max_entries(MAX_GUARDED, BPF_F_NO_PREALLOC);

#[map]
static ALLOWED: LpmTrie<PaddedAddress, u8> =
    LpmTrie::with_max_entries(MAX_ALLOWED, BPF_F_NO_PREALLOC);

/// Nanoseconds that one SYN costs its source.
#[map]
static SYN_COST: Array<u64> = Array::with_max_entries(1, 0);

/// For each source, when its bucket of SYNs will be full again.
#[map]
static SOURCES: LruHashMap<[u64; 2], u64> = LruHashMap::with_max_entries(MAX_SOURCES, 0);

#[map]
static DROPS: PerCpuArray<u64> = PerCpuArray::with_max_entries(rule::COUNT, 0);

/// A bucket holds one second's worth.
const BUCKET_NANOS: u64 = 1_000_000_000;
const SYN: u8 = 0x02;
const FIN_SYN_RST_ACK: u8 = 0x17;

#[xdp(frags)]
fn guard_node(ctx: XdpContext) -> u32 {
    let Some(segment) = tcp_segment(&ctx) else {
        return XDP_PASS;
    };
    if segment.flags & FIN_SYN_RST_ACK == SYN {
        return judge_syn(&segment).unwrap_or(XDP_PASS);
    }
    if let Some(arrivals) = ARRIVALS.get_ptr_mut(segment.source) {
        // SAFETY: the value is this CPU's own, and the kernel made the context.
        unsafe {
            (*arrivals).packets += 1;
            (*arrivals).bytes += bpf_xdp_get_buff_len(ctx.ctx);
        }
    }
    XDP_PASS
}

#[inline(always)]
fn judge_syn(segment: &Segment) -> Option<u32> {
    // SAFETY: the pointer comes from a map lookup.
    let rule = unsafe { *GUARDED.get_ptr(segment.destination)? };
    let source = segment.source.address;
    let is_welcome = match rule {
        rule::ALLOW_LIST => is_allowed(source),
        _ => is_within_rate(source)?,
    };
    if is_welcome {
        return None;
    }
    // SAFETY: the value is this CPU's own.
    unsafe { *DROPS.get_ptr_mut(rule)? += 1 };
    Some(XDP_DROP)
}

#[inline(always)]
fn is_allowed([high, low]: [u64; 2]) -> bool {
    let words = [u64::from(PADDING_BITS + 128), high, low];
    // SAFETY: on this little-endian target the words are a prefix length, the padding and the address.
    ALLOWED
        .get(unsafe { &*words.as_ptr().cast::<Key<PaddedAddress>>() })
        .is_some()
}

/// CPUs that race on one source can each let a SYN through, which errs towards passing.
#[inline(always)]
fn is_within_rate(source: [u64; 2]) -> Option<bool> {
    let cost = *SYN_COST.get(0)?;
    // SAFETY: the helper takes no arguments.
    let now = unsafe { bpf_ktime_get_ns() };
    let Some(full_at) = SOURCES.get_ptr_mut(source) else {
        return SOURCES.insert(source, now + cost, 0).ok().map(|()| true);
    };
    // SAFETY: the pointer comes from a map lookup.
    unsafe {
        let then = (*full_at).max(now) + cost;
        let is_within = then <= now + BUCKET_NANOS;
        if is_within {
            *full_at = then;
        }
        Some(is_within)
    }
}
