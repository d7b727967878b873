//! `--early-first-token`: sends prefill's token as soon as prefill answers, and resumes the stream on decode after it.
//!
//! `offer.rs` decides whether to, `answer.rs` reads the token and writes its events, and `serve.rs` joins those to
//! decode's.

mod answer;
mod offer;
mod serve;

pub(crate) use self::{
    offer::EarlyToken,
    serve::{AfterEarlyToken, serve},
};
