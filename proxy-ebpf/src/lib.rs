//! The values in pdproxy's eBPF maps, defined once for the kernel and for user space.
#![no_std]

/// Most shards that the pinning program chooses among.
pub const MAX_SHARDS: u32 = 64;
/// Most workers counted at once, departed ones with open streams included.
pub const MAX_WORKERS: u32 = 8192;
/// Most upstream sockets counted at once.
pub const MAX_SOCKETS: u32 = 262_144;

/// The traffic of all sockets to one worker.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct WorkerTraffic {
    /// Payload bytes that the worker has acknowledged.
    pub tx_bytes: u64,
    /// Payload bytes that have arrived, each counted once.
    pub rx_bytes: u64,
    /// Segments sent that carried payload.
    pub tx_segments: u64,
    /// Segments received that carried payload.
    pub rx_segments: u64,
    pub retransmits: u64,
    /// Smoothed round-trip time of the socket that measured it last.
    pub rtt_micros: u64,
    /// The part of `rx_bytes` that went from socket to socket.
    pub redirected_bytes: u64,
}

/// One upstream socket, keyed by its cookie. User space sets the first two fields and leaves the rest 0.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct SocketProgress {
    /// Index of the [`WorkerTraffic`] that this socket adds to.
    pub worker: u32,
    /// Its descriptor, which indexes the budgets, or 0 if nothing may be redirected to it.
    pub budget: u32,
    /// 1 once the worker's SYN has given the next two fields their first values.
    pub synchronized: u32,
    /// Sequence number after the last byte received.
    pub received_to: u32,
    /// Sequence number after the last byte acknowledged.
    pub acknowledged_to: u32,
    /// How many of the socket's sent segments were already added.
    pub tx_segments: u32,
    /// 1 once our FIN may be on its way, whose acknowledgement is not a byte.
    pub closing: u32,
}

/// Most connections that are redirected at once.
pub const MAX_REDIRECTED: u32 = 65_536;
/// A connection's budget once its bytes go by TCP. Giving read bytes back never makes it positive.
pub const SPENT_BUDGET: i64 = i64::MIN / 2;

/// Most (address, port) pairs that XDP guards: two for each of the host's addresses.
pub const MAX_GUARDED: u32 = 16_384;
/// Most sources whose rate of SYNs is tracked. The least recently seen is forgotten.
pub const MAX_SOURCES: u32 = 65_536;
/// Most networks that may be allowed to register.
pub const MAX_ALLOWED: u32 = 1024;

/// One end of a TCP connection, in network byte order. IPv4 is mapped into IPv6.
///
/// The fields are whole words because, without CAP_PERFMON, older verifiers refuse to have the two
/// halves of a word on the stack written in ascending order.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct TcpEnd {
    pub address: [u64; 2],
    pub port: u64,
}

#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct Connection {
    /// Another pod may have a connection with the same addresses and ports.
    pub namespace: u64,
    pub client: TcpEnd,
    pub server: TcpEnd,
}

impl Connection {
    #[inline(always)]
    pub fn reversed(self) -> Self {
        Self {
            client: self.server,
            server: self.client,
            ..self
        }
    }

    /// A connection to one of the node's addresses comes from that address, except within 127.0.0.0/8.
    #[inline(always)]
    pub fn is_within_node(&self) -> bool {
        let ([client_high, client_low], [high, low]) = (self.client.address, self.server.address);
        let is_loopback =
            high == 0 && low << 24 == u64::from_le_bytes([0, 0, 0, 0, 0, 0xff, 0xff, 127]);
        is_loopback || (client_high == high && client_low == low)
    }
}

/// An address after four zero bytes, which make whole words of it and its prefix length.
pub type PaddedAddress = [u32; 5];
pub const PADDING_BITS: u32 = 32;

/// What has arrived on the XDP interface from one worker's HTTP port.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct Arrivals {
    pub packets: u64,
    /// Whole frames, headers included.
    pub bytes: u64,
}

/// Which rule guards a port. It also indexes the counters of drops.
pub mod rule {
    /// Only allowed networks may connect.
    pub const ALLOW_LIST: u32 = 0;
    /// Each source may connect only so often.
    pub const RATE: u32 = 1;
    pub const COUNT: u32 = 2;
}

#[cfg(feature = "user")]
#[expect(unsafe_code, reason = "aya moves map values as plain bytes")]
mod plain_data {
    // SAFETY: `repr(C)`, integers only, no padding.
    unsafe impl aya::Pod for super::WorkerTraffic {}
    // SAFETY: `repr(C)`, integers only, no padding.
    unsafe impl aya::Pod for super::SocketProgress {}
    // SAFETY: `repr(C)`, integers only, no padding.
    unsafe impl aya::Pod for super::TcpEnd {}
    // SAFETY: `repr(C)`, integers only, no padding.
    unsafe impl aya::Pod for super::Connection {}
    // SAFETY: `repr(C)`, integers only, no padding.
    unsafe impl aya::Pod for super::Arrivals {}
}
