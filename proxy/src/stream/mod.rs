//! A stream is framed into [`Events`] once, and then passes through *stages*.
//!
//! A stage maps one stream of events to another, and is absent unless a request needs it. A new one is a
//! `Stage` here, which a feature in `request/feature/chosen.rs` puts on each prompt's answer. Three have fixed
//! places instead: `correct.rs` is part of the relay, and `merge/` and `keep_alive.rs` work on a whole request.

mod background;
pub(crate) mod chunk;
pub(crate) mod content;
mod correct;
pub(crate) mod early;
mod edits;
pub(crate) mod event;
pub(crate) mod events;
mod hidden_addresses;
pub(crate) mod keep_alive;
pub(crate) mod merge;
mod meter;
mod output_estimate;
pub(crate) mod resume;
mod stages;
mod usage;

pub(crate) use self::{
    content::{Content, Piece, Served},
    correct::{Correction, PromptCounts},
    event::{EventFormat, StreamProgress},
    events::{Events, Framer, MAX_EVENT},
    hidden_addresses::HiddenAddresses,
    meter::Meter,
    stages::{Stage, Stages},
};
