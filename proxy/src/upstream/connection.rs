//! One HTTP/1.1 connection to a worker.
//!
//! The connection has no task of its own. Whoever waits for its answer drives it, so a token
//! crosses no queue, and dropping the answer closes the socket at once.

use std::{
    cell::Cell,
    convert::Infallible,
    error::Error as _,
    future::poll_fn,
    io,
    os::fd::AsRawFd,
    pin::{Pin, pin},
    rc::Rc,
    sync::Arc,
    task::{Context, Poll, Waker},
    time::{Duration, Instant},
};

use bytes::Bytes;
use hyper::{
    Request, Response,
    body::{Body, Frame, Incoming, SizeHint},
    client::conn::http1,
};
use hyper_util::rt::TokioIo;
use tokio::{net::TcpStream, task::yield_now};
use tokio_rustls::client::TlsStream;
use tokio_util::either::Either;

use super::{silence::SilenceTimer, user_timeout::UserTimeout, waker::ConnectionWaker};
use crate::{
    body::Chunks,
    error::{Fault, LegError},
    fleet::Worker,
    kernel::CountedSocket,
};

/// If a pooled connection closes this soon after a request was sent, the worker had most likely
/// closed it already, for being idle.
const STALE_WITHIN: Duration = Duration::from_secs(1);

type Stream = Either<TcpStream, Box<TlsStream<TcpStream>>>;

/// After writing this much of a body, the shard serves its other sockets before it goes on.
const BYTES_PER_TURN: usize = 256 << 10;

struct LegBody {
    chunks: Chunks,
    /// The bytes that may still be written in this turn. Driving the connection refills it.
    allowance: Rc<Cell<usize>>,
}

impl Body for LegBody {
    type Data = Bytes;
    type Error = Infallible;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, Infallible>>> {
        let allowance = self.allowance.get();
        if allowance == 0 && !self.chunks.is_empty() {
            // Unlike a plain wake-up, this comes only after the runtime has polled its sockets.
            let _ = pin!(yield_now()).poll(cx);
            return Poll::Pending;
        }
        let chunk = self.chunks.take_up_to(allowance);
        self.allowance
            .set(allowance - chunk.as_ref().map_or(0, Bytes::len));
        Poll::Ready(chunk.map(|chunk| Ok(Frame::data(chunk))))
    }

    fn is_end_stream(&self) -> bool {
        self.chunks.is_empty()
    }

    fn size_hint(&self) -> SizeHint {
        SizeHint::with_exact(self.chunks.len() as u64)
    }
}

pub(super) struct HttpConnection {
    pub worker: Arc<Worker>,
    sender: http1::SendRequest<LegBody>,
    /// `None` once the connection has ended.
    driver: Option<http1::Connection<TokioIo<Stream>, LegBody>>,
    waker: ConnectionWaker,
    silence: SilenceTimer,
    user_timeout: UserTimeout,
    awaits_head: bool,
    allowance: Rc<Cell<usize>>,
    was_used: bool,
    /// Declared after the driver, so that it is dropped after the socket closes.
    _counted: Option<CountedSocket>,
}

impl HttpConnection {
    pub async fn over(
        http: &http1::Builder,
        stream: Stream,
        worker: &Arc<Worker>,
        counted: Option<CountedSocket>,
    ) -> Result<Box<Self>, LegError> {
        let socket = match &stream {
            Either::Left(tcp) => tcp.as_raw_fd(),
            Either::Right(tls) => tls.get_ref().0.as_raw_fd(),
        };
        let (sender, driver) = http
            .handshake(TokioIo::new(stream))
            .await
            .map_err(|error| Fault::Unreachable(io::ErrorKind::Other).caused_by(error))?;
        Ok(Box::new(Self {
            worker: worker.clone(),
            sender,
            driver: Some(driver),
            waker: ConnectionWaker::new(),
            silence: SilenceTimer::new(),
            user_timeout: UserTimeout::of(socket),
            awaits_head: false,
            allowance: Rc::default(),
            was_used: false,
            _counted: counted,
        }))
    }

    /// Sends a request and waits for the head of its response.
    pub async fn send(&mut self, request: Request<Chunks>) -> Result<Response<Incoming>, LegError> {
        let sent = Instant::now();
        let was_pooled = std::mem::replace(&mut self.was_used, true);
        self.silence.restart();
        self.awaits_head = true;
        let allowance = self.allowance.clone();
        let request = request.map(|chunks| LegBody { chunks, allowance });
        let mut response = pin!(self.sender.send_request(request));
        let result = poll_fn(|cx| {
            self.drive();
            match response.as_mut().poll(&mut without_waker()) {
                Poll::Pending => self.wait(cx).map(Err),
                Poll::Ready(result) => Poll::Ready(result.map_err(classify)),
            }
        });
        let result = result.await;
        self.awaits_head = false;
        self.silence.restart();
        result.map_err(|mut error| {
            if error.fault == Fault::Closed && was_pooled && sent.elapsed() < STALE_WITHIN {
                error.fault = Fault::Stale;
            }
            error
        })
    }

    /// Reads the next part of the body of a response that came on this connection.
    pub fn poll_data(
        &mut self,
        body: &mut Incoming,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Bytes, LegError>>> {
        let mut was_driven = false;
        loop {
            match Pin::new(&mut *body).poll_frame(&mut without_waker()) {
                Poll::Ready(Some(Ok(frame))) => match frame.into_data() {
                    Ok(data) => {
                        self.silence.restart();
                        return Poll::Ready(Some(Ok(data)));
                    }
                    Err(_trailers) => was_driven = false,
                },
                Poll::Ready(Some(Err(error))) => return Poll::Ready(Some(Err(classify(error)))),
                Poll::Ready(None) => return Poll::Ready(None),
                Poll::Pending if !was_driven && self.drive() => was_driven = true,
                Poll::Pending => return self.wait(cx).map(|error| Some(Err(error))),
            }
        }
    }

    /// Whether the connection can take a request. This notices a close that came while it was idle.
    pub fn is_idle(&mut self) -> bool {
        self.drive();
        self.driver.is_some() && self.sender.is_ready()
    }

    /// Reads and writes the socket, and returns false if there was no wake-up and so nothing to do.
    /// hyper reports errors through the response or its body.
    fn drive(&mut self) -> bool {
        let Some(mut cx) = self.waker.take_wake_up() else {
            return false;
        };
        self.allowance.set(BYTES_PER_TURN);
        if self.silence.advance(&mut cx) && self.driver.is_some() {
            self.user_timeout.update(self.awaits_head);
        }
        if let Some(driver) = &mut self.driver
            && Pin::new(driver).poll(&mut cx).is_ready()
        {
            self.driver = None;
        }
        true
    }

    /// Waits for a reason to drive the connection again, unless its worker will never answer.
    fn wait(&self, cx: &Context<'_>) -> Poll<LegError> {
        if self.silence.is_silent() && self.worker.has_stopped() {
            return Poll::Ready(Fault::Stopped.into());
        }
        self.waker.register(cx);
        Poll::Pending
    }
}

/// A response and its body become ready only when the connection is driven, so they need no waker.
fn without_waker() -> Context<'static> {
    Context::from_waker(Waker::noop())
}

fn classify(error: hyper::Error) -> LegError {
    use io::ErrorKind::{HostUnreachable, NetworkUnreachable, TimedOut};
    let io = error
        .source()
        .and_then(|source| source.downcast_ref::<io::Error>());
    let fault = match io.map(io::Error::kind) {
        Some(TimedOut | HostUnreachable | NetworkUnreachable) => Fault::Vanished,
        _ if error.is_parse() => Fault::Unusable("something that is not HTTP"),
        _ => Fault::Closed,
    };
    fault.caused_by(error)
}
