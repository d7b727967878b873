//! The part of HTTP/1.1 that workers need, without any I/O.
//!
//! hyper's client would cost each connection two buffers and each request several channels.

mod body;
mod head;
#[cfg(any(test, fuzzing))]
pub(crate) mod oracle;
mod request;
#[cfg(test)]
mod tests;

pub(crate) use self::{
    body::{BodyDecoder, BodyProgress},
    head::{HeadParser, says_close},
    request::{Encoded, WireRequest},
};
