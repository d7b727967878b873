//! Gives each new client connection to the shard that has the fewest.

use aya_ebpf::{
    bindings::sk_action::SK_PASS,
    macros::{map, sk_reuseport},
    maps::{Array, ReusePortSockArray},
    programs::SkReuseportContext,
};
use aya_log_ebpf::debug;
use pdproxy_ebpf::MAX_SHARDS;

use crate::atomic;

/// Each shard's listener. The loader sizes the three maps to the number of shards.
#[map]
static LISTENERS: ReusePortSockArray = ReusePortSockArray::with_max_entries(MAX_SHARDS, 0);

/// Connections given to each shard. Counted here because a burst is pinned before any is accepted.
#[map]
static PINNED: Array<u64> = Array::with_max_entries(MAX_SHARDS, 0);

/// How many of those are over. Only user space writes it.
#[map]
static RELEASED: Array<u64> = Array::with_max_entries(MAX_SHARDS, 0);

#[sk_reuseport(migrate)]
fn pin_connection(ctx: SkReuseportContext) -> u32 {
    pin(&ctx);
    // Passing with nothing selected leaves the choice to the kernel's hash.
    SK_PASS
}

/// A program of its own, as without CAP_PERFMON old verifiers refuse the code for a log line even
/// where it can never run.
#[sk_reuseport(migrate)]
fn pin_and_log(ctx: SkReuseportContext) -> u32 {
    match pin(&ctx) {
        Some(shard) => debug!(&ctx, "pinned a connection to shard {}", shard),
        None => debug!(&ctx, "the least loaded shard is not listening"),
    }
    SK_PASS
}

#[inline(always)]
fn pin(ctx: &SkReuseportContext) -> Option<u32> {
    let shard = least_loaded();
    LISTENERS.select_reuseport(ctx, shard).ok()?;
    let pinned = PINNED.get_ptr_mut(shard)?;
    // SAFETY: the pointer comes from a map lookup.
    unsafe { atomic::add(pinned, 1) };
    Some(shard)
}

/// A shard's rank is one word, with its number in the lowest bits. Were the number kept apart, it
/// would be spilled as half a word, which older verifiers refuse without CAP_PERFMON.
#[inline(always)]
fn least_loaded() -> u32 {
    const { assert!(MAX_SHARDS <= 1 << u8::BITS) };
    let mut best_rank = u64::MAX;
    for shard in 0..MAX_SHARDS {
        let (Some(&pinned), Some(&released)) = (PINNED.get(shard), RELEASED.get(shard)) else {
            break;
        };
        // Connections that came without a pick can make this negative for a moment.
        let load = (pinned.wrapping_sub(released) as i64).max(0) as u64;
        // Ties go to the shard that has had the fewest, so that short connections spread too.
        let rank = load << 40 | u64::from(pinned as u32) << u8::BITS | u64::from(shard);
        best_rank = best_rank.min(rank);
    }
    u32::from(best_rank as u8)
}
