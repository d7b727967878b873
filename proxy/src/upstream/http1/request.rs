//! Writes a request as the bytes that a worker receives.

use std::io::{Cursor, Write};

use bytes::{Buf, buf::Chain};
use hyper::{
    HeaderMap, Method,
    header::{HeaderName, HeaderValue},
    http::uri::PathAndQuery,
};

use crate::body::Chunks;

/// Most heads fit in this, so that they take one allocation.
const USUAL_HEAD: usize = 512;

pub(crate) type Encoded = Chain<Cursor<Vec<u8>>, Chunks>;

/// A head is only ever made of hyper's checked types, so no value can add a line to it.
pub(crate) struct WireRequest {
    head: Vec<u8>,
    pub is_head_method: bool,
    /// Such a request gives its length even if that is 0.
    expects_body: bool,
    body: Chunks,
}

impl WireRequest {
    pub fn new(method: &Method, target: &PathAndQuery, body: Chunks) -> Self {
        let mut head = Vec::with_capacity(USUAL_HEAD);
        for part in [method.as_str(), " ", target.as_str(), " HTTP/1.1\r\n"] {
            head.extend_from_slice(part.as_bytes());
        }
        Self {
            head,
            is_head_method: method == Method::HEAD,
            expects_body: matches!(*method, Method::POST | Method::PUT | Method::PATCH),
            body,
        }
    }

    pub fn add_header(&mut self, name: &HeaderName, value: &HeaderValue) {
        for part in [name.as_str().as_bytes(), b": ", value.as_bytes(), b"\r\n"] {
            self.head.extend_from_slice(part);
        }
    }

    /// Adds the headers of `own` that have a value, and those of `passed` that they do not replace.
    pub fn add_headers<'a>(
        &mut self,
        own: impl Iterator<Item = &'a (HeaderName, Option<&'a HeaderValue>)> + Clone,
        passed: &HeaderMap,
    ) {
        let own = own.filter_map(|(name, value)| Some((name, (*value)?)));
        let is_replaced = |passed| own.clone().any(|(name, _)| name == passed);
        for (name, value) in passed.iter().filter(|(name, _)| !is_replaced(*name)) {
            self.add_header(name, value);
        }
        own.for_each(|(name, value)| self.add_header(name, value));
    }

    pub fn encode(mut self) -> Encoded {
        if self.expects_body || !self.body.is_empty() {
            let _ = write!(self.head, "content-length: {}\r\n", self.body.len());
        }
        self.head.extend_from_slice(b"\r\n");
        Buf::chain(Cursor::new(self.head), self.body)
    }
}
