//! Which slots a request goes to.

mod decode_cache;
pub mod groups;
mod kv_events;
mod models;
mod prefill_hits;
mod prefix_fetch;
mod prefixes;
mod ranks;
mod routing;
mod sim_kv_events;
mod weights;
