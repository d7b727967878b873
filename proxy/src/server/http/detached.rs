//! Sends the rest of a chunked response without hyper.
//!
//! hyper keeps two buffers of 8 KiB for a connection, and runs its whole state machine for each
//! token. So once a stream has to wait for its worker, hyper's connection is dropped and the chunks
//! are written here. The client's next request gets a new one.

use std::{
    cell::Cell,
    io::{self, ErrorKind},
    mem::take,
    pin::Pin,
    task::{Context, Poll, ready},
};

use hyper::{
    Method, Request, Response, StatusCode, Version,
    body::Body,
    header::{CONTENT_LENGTH, TRANSFER_ENCODING},
};
use tokio::io::{AsyncRead, AsyncWrite};

use super::{activity::Activity, client_io::ClientIo};
use crate::upstream::{MAX_PIECE, http1::says_close};

const LAST_CHUNK: &[u8] = b"0\r\n\r\n";

thread_local! {
    /// All of a shard's streams write from this buffer. One whose client is slow keeps it, and the
    /// next makes another.
    static SPARE: Cell<Vec<u8>> = Cell::default();
}

/// What must be known about a response to finish it without hyper.
#[derive(Clone, Copy)]
pub(super) struct Detachable {
    /// The connection takes no further request.
    pub is_last: bool,
}

impl Detachable {
    /// Only HTTP/1.1 has chunks. A chunked request is left to hyper too, which alone knows whether it
    /// also had a length, and so must be the connection's last.
    pub fn for_request<B>(request: &Request<B>) -> Option<Self> {
        let is_plain = request.version() == Version::HTTP_11
            && request.method() != Method::HEAD
            && !request.headers().contains_key(TRANSFER_ENCODING);
        let is_last = says_close(request.headers());
        is_plain.then_some(Self { is_last })
    }

    pub fn with_response(self, response: &Response<impl Body>) -> Option<Self> {
        let is_chunked = response.status() == StatusCode::OK
            && !response.headers().contains_key(CONTENT_LENGTH)
            && response.body().size_hint().exact().is_none();
        let is_last = self.is_last || says_close(response.headers());
        is_chunked.then_some(Self { is_last })
    }
}

#[derive(Default)]
pub(super) struct ChunkWriter {
    /// It has no capacity while the stream is quiet.
    output: Vec<u8>,
    written: usize,
    has_ended: bool,
}

impl ChunkWriter {
    /// Ready once the kernel has the whole response. Fails if the client leaves or the body breaks.
    pub fn poll_send<T: AsyncRead + AsyncWrite + Unpin>(
        &mut self,
        client: &mut ClientIo<T>,
        cx: &mut Context<'_>,
    ) -> Poll<io::Result<()>> {
        if let Poll::Ready(result) = self.poll_chunks(client, cx) {
            return Poll::Ready(result);
        }
        let closed = client.poll_closed(cx);
        closed.map(|()| Err(ErrorKind::UnexpectedEof.into()))
    }

    fn poll_chunks<T: AsyncWrite + Unpin>(
        &mut self,
        client: &mut ClientIo<T>,
        cx: &mut Context<'_>,
    ) -> Poll<io::Result<()>> {
        loop {
            let mut is_waiting = false;
            if self.output.is_empty() {
                self.output = SPARE.take();
                is_waiting = self.gather(&client.activity, cx)?.is_pending();
            }
            ready!(self.poll_output(client, cx))?;
            if self.has_ended {
                return Poll::Ready(Ok(()));
            } else if is_waiting {
                return Poll::Pending;
            }
        }
    }

    /// Takes all that the body has ready, so that it leaves in one write.
    fn gather(&mut self, activity: &Activity, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        while !self.has_ended && self.output.len() < MAX_PIECE {
            match ready!(activity.poll_body(cx)) {
                Some(frame) => {
                    let frame = frame.map_err(io::Error::other)?;
                    let data = frame.data_ref().filter(|data| !data.is_empty());
                    data.inspect(|data| add_chunk(&mut self.output, data));
                }
                None => {
                    activity.response_ended();
                    self.output.extend_from_slice(LAST_CHUNK);
                    self.has_ended = true;
                }
            }
        }
        Poll::Ready(Ok(()))
    }

    fn poll_output(
        &mut self,
        client: &mut (impl AsyncWrite + Unpin),
        cx: &mut Context<'_>,
    ) -> Poll<io::Result<()>> {
        let mut client = Pin::new(client);
        while self.written < self.output.len() {
            match ready!(client.as_mut().poll_write(cx, &self.output[self.written..]))? {
                0 => return Poll::Ready(Err(ErrorKind::WriteZero.into())),
                length => self.written += length,
            }
        }
        ready!(client.poll_flush(cx))?;
        self.written = 0;
        self.output.clear();
        SPARE.set(take(&mut self.output));
        Poll::Ready(Ok(()))
    }
}

fn add_chunk(output: &mut Vec<u8>, data: &[u8]) {
    let places = (0..=data.len().ilog2() / 4).rev();
    output.extend(places.map(|place| b"0123456789ABCDEF"[data.len() >> (4 * place) & 15]));
    output.extend_from_slice(b"\r\n");
    output.extend_from_slice(data);
    output.extend_from_slice(b"\r\n");
}

#[cfg(test)]
mod tests {
    use bytes::Bytes;
    use futures_util::stream;
    use http_body_util::{Full, StreamBody};
    use hyper::body::Frame;

    use super::*;

    /// hyper gives such a body a `Content-Length`, so chunks would corrupt it.
    #[test]
    fn a_body_of_known_size_stays_with_hyper() {
        let request = Detachable { is_last: false };
        let whole = Full::new(Bytes::from_static(b"{}"));
        assert!(request.with_response(&Response::new(whole)).is_none());
        let stream = StreamBody::new(stream::empty::<io::Result<Frame<Bytes>>>());
        assert!(request.with_response(&Response::new(stream)).is_some());
    }

    #[test]
    fn a_chunk_begins_with_its_length_in_hex() {
        for length in [1, 15, 16, 171, 255, 256, 65_535, 65_536] {
            let (mut output, data) = (Vec::new(), "a".repeat(length));
            add_chunk(&mut output, data.as_bytes());
            assert_eq!(output, format!("{length:X}\r\n{data}\r\n").as_bytes());
        }
    }
}
