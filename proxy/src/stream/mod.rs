//! A stream is framed into [`Events`] once, and then passes through *stages*.
//!
//! A stage maps one stream of events to another, and is absent unless a request needs it. A new one is a
//! file here, and a line in `stages.rs`.

mod cache_counts;
pub(crate) mod chunk;
mod correct;
mod edits;
pub(crate) mod events;
mod hidden_addresses;
pub(crate) mod keep_alive;
pub(crate) mod merge;
mod meter;
pub(crate) mod resume;
mod usage;

pub(crate) use self::{
    correct::{Correction, PromptCounts},
    events::{EventFormat, Framer, Kind, MAX_EVENT, StreamProgress},
    hidden_addresses::HiddenAddresses,
    keep_alive::KeepAlive,
    meter::{Meter, UNLISTED},
};
