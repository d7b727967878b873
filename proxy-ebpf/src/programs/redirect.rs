//! Passes what a worker on this node writes straight to the proxy's socket, past the TCP stack.
//!
//! That path has no back-pressure, so each connection has a budget of unread bytes. Once a write exceeds it,
//! the rest of the answer goes by TCP. A socket gives out its redirected bytes first, which keeps the order.

use aya_ebpf::{
    bindings::{
        BPF_F_INGRESS, BPF_F_MMAPABLE, BPF_F_NO_PREALLOC, BPF_SOCK_OPS_ACTIVE_ESTABLISHED_CB,
        BPF_SOCK_OPS_PASSIVE_ESTABLISHED_CB, BPF_SOCK_OPS_STATE_CB, BPF_SOCK_OPS_STATE_CB_FLAG,
        BPF_TCP_CLOSE, sk_action::SK_PASS,
    },
    helpers::bpf_get_netns_cookie,
    macros::{map, sk_msg, sock_ops},
    maps::{Array, HashMap, SockHash},
    programs::{SkMsgContext, SockOpsContext},
};
use pdproxy_ebpf::{Connection, MAX_REDIRECTED, MAX_SOCKETS, SPENT_BUDGET, TcpEnd};

use crate::{atomic, traffic};

/// The proxy's connections to this node.
#[map]
static LEGS: HashMap<Connection, Leg> =
    HashMap::with_max_entries(MAX_REDIRECTED, BPF_F_NO_PREALLOC);

/// The proxy's ends of those connections.
#[map]
static RECEIVERS: SockHash<Connection> = SockHash::with_max_entries(MAX_REDIRECTED, 0);

/// The workers' ends, which are the only sockets that [`redirect_write`] sees.
#[map]
static SENDERS: SockHash<Connection> = SockHash::with_max_entries(MAX_REDIRECTED, 0);

/// How many more bytes each leg may be given. The proxy has these in its memory, and adds what it reads.
#[map]
static BUDGETS: Array<i64> = Array::with_max_entries(MAX_SOCKETS, BPF_F_MMAPABLE);

const AF_INET: u32 = 2;

#[repr(C)]
struct Leg {
    worker: u32,
    budget: u32,
}

/// The connection of a socket, as if it were the client. Both kinds of context have these fields.
macro_rules! connection_of {
    ($context:expr) => {{
        let socket = $context;
        // SAFETY: the kernel made the context. The verifier allows only whole words at fixed offsets.
        unsafe {
            let word = |field: *const u32| field.read_volatile();
            let is_ipv4 = word(&raw const (*socket).family) == AF_INET;
            let end = |ipv4: *const u32, ipv6: *const [u32; 4], port: u32| {
                let ipv6 = ipv6.cast::<u32>();
                let own = [word(ipv6), word(ipv6.add(1)), word(ipv6.add(2)), word(ipv6.add(3))];
                let mapped = [0, 0, 0xffff_u32.to_be(), word(ipv4)];
                let [a, b, c, d] = if is_ipv4 { mapped } else { own };
                let join = |low: u32, high: u32| u64::from(low) | u64::from(high) << 32;
                TcpEnd { address: [join(a, b), join(c, d)], port: u64::from((port as u16).to_be()) }
            };
            let local_port = word(&raw const (*socket).local_port);
            let remote_port = u32::from_be(word(&raw const (*socket).remote_port));
            Connection {
                namespace: bpf_get_netns_cookie(socket.cast()),
                client: end(&raw const (*socket).local_ip4, &raw const (*socket).local_ip6, local_port),
                server: end(&raw const (*socket).remote_ip4, &raw const (*socket).remote_ip6, remote_port),
            }
        }
    }};
}

#[sock_ops]
fn pair_sockets(ctx: SockOpsContext) -> u32 {
    match ctx.op() {
        BPF_SOCK_OPS_ACTIVE_ESTABLISHED_CB => drop(add_receiver(&ctx)),
        BPF_SOCK_OPS_PASSIVE_ESTABLISHED_CB => add_sender(&ctx),
        BPF_SOCK_OPS_STATE_CB if ctx.arg(1) == BPF_TCP_CLOSE => {
            let _ = LEGS.remove(connection_of!(ctx.ops));
        }
        _ => {}
    }
    // 1 leaves the kernel's decision as it is.
    1
}

#[inline(always)]
fn add_receiver(ctx: &SockOpsContext) -> Option<()> {
    let (socket, _) = traffic::find(ctx)?;
    // SAFETY: the pointer comes from a map lookup.
    let (worker, budget) = unsafe { ((*socket).worker, (*socket).budget) };
    let mut connection = connection_of!(ctx.ops);
    if budget == 0 || !connection.is_within_node() {
        return None;
    }
    ctx.set_cb_flags((ctx.cb_flags() | BPF_SOCK_OPS_STATE_CB_FLAG) as i32)
        .ok()?;
    // SAFETY: the kernel made the context.
    let own_end = unsafe { &mut *ctx.ops };
    RECEIVERS.update(&mut connection, own_end, 0).ok()?;
    LEGS.insert(connection, Leg { worker, budget }, 0).ok()
}

#[inline(always)]
fn add_sender(ctx: &SockOpsContext) {
    let mut connection = connection_of!(ctx.ops).reversed();
    if LEGS.get_ptr(connection).is_some() {
        // This also puts out any dead socket of an earlier connection with the same ports.
        // SAFETY: the kernel made the context.
        let _ = SENDERS.update(&mut connection, unsafe { &mut *ctx.ops }, 0);
    }
}

#[sk_msg]
fn redirect_write(ctx: SkMsgContext) -> u32 {
    redirect(&ctx);
    // A write that was not redirected goes by TCP.
    SK_PASS
}

#[inline(always)]
fn redirect(ctx: &SkMsgContext) -> Option<()> {
    let mut connection = connection_of!(ctx.msg).reversed();
    let (leg, size) = (LEGS.get_ptr(connection)?, i64::from(ctx.size()));
    // SAFETY: `leg`, `budget` and `worker` come from map lookups.
    unsafe {
        let budget = BUDGETS.get_ptr_mut((*leg).budget)?;
        let worker = traffic::WORKERS.get_ptr_mut((*leg).worker)?;
        if budget.read_volatile() < size {
            budget.write_volatile(SPENT_BUDGET);
        } else if RECEIVERS.redirect_msg(ctx, &mut connection, BPF_F_INGRESS.into())
            == SK_PASS.into()
        {
            atomic::add(budget.cast(), -size as u64);
            atomic::add(&raw mut (*worker).rx_bytes, size as u64);
            atomic::add(&raw mut (*worker).redirected_bytes, size as u64);
        }
    }
    Some(())
}
