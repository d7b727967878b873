//! One HTTP/1.1 connection to a worker.
//!
//! The connection has no task and no buffer of its own. Whoever waits for its answer reads the
//! socket, so a token crosses no queue, and dropping the answer closes the socket at once.

use std::{
    future::poll_fn,
    io::{self, ErrorKind},
    os::fd::AsRawFd,
    pin::pin,
    sync::Arc,
    task::{Context, Poll, ready},
    time::{Duration, Instant},
};

use anyhow::anyhow;
use bytes::{BufMut, Bytes, BytesMut};
use futures_util::FutureExt;
use hyper::Response;
use tokio::{io::AsyncReadExt, net::TcpStream, task::unconstrained};
use tokio_rustls::client::TlsStream;
use tokio_util::either::Either;

use super::{
    connect::UserTimeout,
    http1::{BodyDecoder, BodyProgress, HeadParser, WireRequest},
    outgoing::Outgoing,
    read_buffer,
    redirected::RedirectedStream,
    silence::SilenceTimer,
};
use crate::{
    error::{Fault, LegError},
    fleet::Worker,
    kernel::CountedSocket,
    util::bytes_per_turn,
};

/// If a pooled connection closes this soon after a request was sent, the worker had most likely
/// closed it already, for being idle.
const STALE_WITHIN: Duration = Duration::from_secs(1);
const NOT_HTTP: Fault = Fault::Unusable("something that is not HTTP");

type Stream = Either<TcpStream, Either<RedirectedStream, Box<TlsStream<TcpStream>>>>;

pub(crate) struct HttpConnection {
    pub worker: Arc<Worker>,
    stream: Stream,
    /// `None` once the request has been written, which frees its body.
    outgoing: Option<Outgoing>,
    /// `None` until the response's head has come.
    decoder: Option<BodyDecoder>,
    /// The part of the body that came together with the head.
    first_data: Option<Bytes>,
    is_reusable: bool,
    silence: SilenceTimer,
    user_timeout: UserTimeout,
    /// Declared after the stream, so that it is dropped after the socket closes.
    _counted: Option<CountedSocket>,
}

impl HttpConnection {
    pub fn over(stream: Stream, worker: &Arc<Worker>, counted: Option<CountedSocket>) -> Box<Self> {
        let socket = match &stream {
            Either::Left(tcp) => tcp.as_raw_fd(),
            Either::Right(Either::Left(redirected)) => redirected.tcp.as_raw_fd(),
            Either::Right(Either::Right(tls)) => tls.get_ref().0.as_raw_fd(),
        };
        Box::new(Self {
            worker: worker.clone(),
            stream,
            outgoing: None,
            decoder: None,
            first_data: None,
            is_reusable: true,
            silence: SilenceTimer::new(),
            user_timeout: UserTimeout::of(socket),
            _counted: counted,
        })
    }

    /// Sends a request and waits for the head of its response, which may come before the request
    /// has been written.
    pub async fn send(&mut self, request: WireRequest) -> Result<Response<()>, LegError> {
        // Only a connection that has had an answer has a decoder.
        let (sent, was_pooled) = (Instant::now(), self.decoder.take().is_some());
        if let Either::Right(Either::Left(redirected)) = &self.stream {
            redirected.budget.renew();
        }
        let mut parser = HeadParser::new(request.is_head_method);
        self.outgoing = Some(Outgoing::new(request.encode()));
        self.silence.restart();
        let head = poll_fn(|cx| self.poll_head(&mut parser, cx)).await;
        head.map_err(|mut error| {
            if error.fault == Fault::Closed && was_pooled && sent.elapsed() < STALE_WITHIN {
                error.fault = Fault::Stale;
            }
            error
        })
    }

    fn poll_head(
        &mut self,
        parser: &mut HeadParser,
        cx: &mut Context<'_>,
    ) -> Poll<Result<Response<()>, LegError>> {
        loop {
            let input = ready!(self.poll_input(cx))?;
            if input.is_empty() {
                return Poll::Ready(Err(Fault::Closed.into()));
            }
            if let Some(mut head) = parser.push(input).map_err(|why| NOT_HTTP.caused_by(why))? {
                self.is_reusable &= head.keeps_alive;
                self.decoder.insert(head.decoder).decode(&mut head.rest);
                self.first_data = (!head.rest.is_empty()).then(|| head.rest.freeze());
                return Poll::Ready(Ok(head.response));
            }
        }
    }

    /// Reads the next part of the response's body.
    pub fn poll_data(&mut self, cx: &mut Context<'_>) -> Poll<Option<Result<Bytes, LegError>>> {
        if let Some(data) = self.first_data.take() {
            return Poll::Ready(Some(Ok(data)));
        }
        loop {
            match self.body_status() {
                BodyProgress::Unfinished => {}
                BodyProgress::Ended | BodyProgress::EndedLast => return Poll::Ready(None),
                BodyProgress::BadChunk => Err(NOT_HTTP.caused_by(anyhow!("a chunk is malformed")))?,
            }
            let mut input = ready!(self.poll_input(cx))?;
            let decoder = self.decoder.as_mut().ok_or(LegError::from(Fault::Closed))?;
            if input.is_empty() {
                decoder.close();
                let is_cut = decoder.status() == BodyProgress::Unfinished;
                return Poll::Ready(is_cut.then(|| Err(Fault::Closed.into())));
            }
            decoder.decode(&mut input);
            if !input.is_empty() {
                return Poll::Ready(Some(Ok(input.freeze())));
            }
        }
    }

    /// How much of the body has not been returned yet, if the worker has given its length.
    pub fn bytes_left(&self) -> Option<usize> {
        let unread = self.decoder.as_ref()?.bytes_left()?;
        unread.checked_add(self.first_data.as_ref().map_or(0, Bytes::len))
    }

    /// Like [`Self::poll_data`], but adds the part to `whole`. If that has room, a body with a length is read straight into it.
    pub fn poll_append(
        &mut self,
        cx: &mut Context<'_>,
        whole: &mut Vec<u8>,
    ) -> Poll<Option<Result<(), LegError>>> {
        let room = (whole.capacity() - whole.len()).min(bytes_per_turn(whole.len()));
        let Some(left) = self
            .bytes_left()
            .filter(|_| self.first_data.is_none() && room > 0)
        else {
            return self
                .poll_data(cx)
                .map_ok(|data| whole.extend_from_slice(&data));
        };
        let mut room = whole.limit(room.min(left));
        let length =
            ready!(self.poll_with(cx, |stream, cx| pin!(stream.read_buf(&mut room)).poll(cx)))?;
        let decoder = self.decoder.as_mut().filter(|_| length > 0);
        decoder.ok_or(LegError::from(Fault::Closed))?.skip(length);
        Poll::Ready(Some(Ok(())))
    }

    fn body_status(&self) -> BodyProgress {
        (self.decoder.as_ref()).map_or(BodyProgress::Unfinished, BodyDecoder::status)
    }

    /// Whether [`Self::poll_data`] has returned all of the body.
    pub fn has_ended(&self) -> bool {
        self.first_data.is_none() && self.body_status().is_whole()
    }

    /// Whether the connection can take another request.
    pub fn is_idle(&mut self) -> bool {
        let has_ended_in_order = self.is_reusable
            && self.outgoing.is_none()
            && self.body_status() == BodyProgress::Ended;
        has_ended_in_order && self.is_quiet()
    }

    /// False if the worker has closed the connection, or has sent something unasked.
    pub fn is_quiet(&mut self) -> bool {
        // Tokio would report no input if this task had used up its share of polls.
        let input = unconstrained(poll_fn(|cx| read_buffer::poll_read(&mut self.stream, cx)));
        input.now_or_never().is_none()
    }

    /// Returns no bytes once the worker has closed the connection.
    fn poll_input(&mut self, cx: &mut Context<'_>) -> Poll<Result<BytesMut, LegError>> {
        self.poll_with(cx, read_buffer::poll_read)
    }

    /// Goes on with the request, and waits for input unless the worker will never send any.
    fn poll_with<T>(
        &mut self,
        cx: &mut Context<'_>,
        read: impl FnOnce(&mut Stream, &mut Context<'_>) -> Poll<io::Result<T>>,
    ) -> Poll<Result<T, LegError>> {
        self.write_request(cx).map_err(classify)?;
        if let Poll::Ready(input) = read(&mut self.stream, cx) {
            self.silence.restart();
            return Poll::Ready(input.map_err(classify));
        }
        if self.silence.advance(cx) {
            self.user_timeout.update(self.decoder.is_none());
        }
        if self.silence.is_silent() && self.worker.has_stopped() {
            Poll::Ready(Err(Fault::Stopped.into()))
        } else {
            Poll::Pending
        }
    }

    fn write_request(&mut self, cx: &mut Context<'_>) -> io::Result<()> {
        let Some(outgoing) = &mut self.outgoing else {
            return Ok(());
        };
        let Poll::Ready(written) = outgoing.poll_write(&mut self.stream, cx) else {
            return Ok(());
        };
        self.outgoing = None;
        self.is_reusable &= written.is_ok();
        written.or_else(|error| match error.kind() {
            // A worker that refuses a request may close without reading it. Its answer can still be read.
            ErrorKind::BrokenPipe | ErrorKind::ConnectionReset => Ok(()),
            _ => Err(error),
        })
    }
}

fn classify(error: io::Error) -> LegError {
    use ErrorKind::{HostUnreachable, NetworkUnreachable, TimedOut};
    match error.kind() {
        TimedOut | HostUnreachable | NetworkUnreachable => Fault::Vanished.caused_by(error),
        _ => Fault::Closed.caused_by(error),
    }
}
