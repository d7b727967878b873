//! One HTTP/1.1 connection to a worker. It has no task of its own: whoever waits for its answer
//! drives it, so a token crosses no queue, and dropping the answer closes the socket at once.

use std::{
    cell::Cell,
    convert::Infallible,
    error::Error as _,
    future::poll_fn,
    io,
    pin::{Pin, pin},
    rc::Rc,
    task::{Context, Poll, Waker},
    time::{Duration, Instant},
};

use bytes::Bytes;
use hyper::{
    Request, Response,
    body::{Body, Frame, SizeHint},
    client::conn::http1,
};
use hyper_util::rt::TokioIo;
use tokio::{net::TcpStream, task::yield_now};
use tokio_rustls::client::TlsStream;
use tokio_util::either::Either;

use super::{Reply, pool::Pool, waker::ConnectionWaker};
use crate::{
    body::Chunks, error::Fault, fleet::WorkerId, kernel::CountedSocket, telemetry::span::Span,
};

/// A close that comes later than this after a request did not cross it on the way.
const CROSSING: Duration = Duration::from_secs(1);

type Stream = Either<TcpStream, Box<TlsStream<TcpStream>>>;

/// Most of a body that is written before the shard's other sockets get their turn.
const BYTES_PER_TURN: usize = 256 << 10;

struct LegBody {
    pieces: Chunks,
    /// What is left of this turn. Driving the connection begins the next.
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
        if allowance == 0 && !self.pieces.is_empty() {
            // Unlike a plain wake-up, this comes only after the runtime has polled its sockets.
            let _ = pin!(yield_now()).poll(cx);
            return Poll::Pending;
        }
        let piece = self.pieces.take_up_to(allowance);
        self.allowance
            .set(allowance - piece.as_ref().map_or(0, Bytes::len));
        Poll::Ready(piece.map(|piece| Ok(Frame::data(piece))))
    }

    fn is_end_stream(&self) -> bool {
        self.pieces.is_empty()
    }

    fn size_hint(&self) -> SizeHint {
        SizeHint::with_exact(self.pieces.len() as u64)
    }
}

pub(super) struct HttpConnection {
    sender: http1::SendRequest<LegBody>,
    /// `None` once the connection has ended.
    driver: Option<http1::Connection<TokioIo<Stream>, LegBody>>,
    bell: ConnectionWaker,
    allowance: Rc<Cell<usize>>,
    used: bool,
    /// Declared after the driver, so that it is dropped after the socket closes.
    _counted: Option<CountedSocket>,
}

impl HttpConnection {
    pub async fn over(stream: Stream, counted: Option<CountedSocket>) -> Result<Box<Self>, Fault> {
        let handshake = http1::handshake(TokioIo::new(stream)).await;
        let (sender, driver) = handshake.map_err(|_| Fault::Unreachable(io::ErrorKind::Other))?;
        Ok(Box::new(Self {
            sender,
            driver: Some(driver),
            bell: ConnectionWaker::new(),
            allowance: Rc::default(),
            used: false,
            _counted: counted,
        }))
    }

    /// Moves bytes, unless nothing has happened since it last did. Errors reach the response or its
    /// body, which is where they are read.
    pub fn drive(&mut self) -> bool {
        let Some(mut cx) = self.bell.answer() else {
            return false;
        };
        self.allowance.set(BYTES_PER_TURN);
        if let Some(driver) = &mut self.driver
            && Pin::new(driver).poll(&mut cx).is_ready()
        {
            self.driver = None;
        }
        true
    }

    /// Wakes this task when there is reason to drive again.
    pub fn wait<T>(&self, cx: &Context<'_>) -> Poll<T> {
        self.bell.listen(cx);
        Poll::Pending
    }

    /// Whether it can take a request, having noticed a close that came while it was idle.
    pub fn is_idle(&mut self) -> bool {
        self.drive();
        self.driver.is_some() && self.sender.is_ready()
    }
}

pub(crate) struct Connection {
    pub(super) wire: Box<HttpConnection>,
    worker: WorkerId,
    pool: Rc<Pool>,
}

impl Connection {
    pub(super) fn new(wire: Box<HttpConnection>, worker: WorkerId, pool: Rc<Pool>) -> Self {
        Self { wire, worker, pool }
    }

    /// The span lasts for as long as the leg does.
    pub async fn send(
        mut self,
        request: Request<Chunks>,
        mut span: Option<Box<Span>>,
    ) -> Result<Response<Reply>, Fault> {
        let sent = Instant::now();
        let was_pooled = std::mem::replace(&mut self.wire.used, true);
        let allowance = self.wire.allowance.clone();
        let request = request.map(|pieces| LegBody { pieces, allowance });
        let mut response = pin!(self.wire.sender.send_request(request));
        let response = poll_fn(|cx| {
            self.wire.drive();
            // Only driving can make it ready, so it needs no waker of its own.
            match response
                .as_mut()
                .poll(&mut Context::from_waker(Waker::noop()))
            {
                Poll::Pending => self.wire.wait(cx),
                ready => ready,
            }
        });
        let result = response.await.map_err(|error| match classify(&error) {
            Fault::Closed if was_pooled && sent.elapsed() < CROSSING => Fault::Stale,
            fault => fault,
        });
        if let Some(span) = &mut span {
            match result.as_ref().map(Response::status) {
                Ok(status) if status.is_server_error() => span.fail(Fault::Status(status)),
                Ok(status) => span.number("http.response.status_code", status.as_u16()),
                Err(fault) => span.fail(fault),
            }
        }
        Ok(result?.map(|body| Reply::new(body, self, span)))
    }

    /// For a connection whose answer was read to its end.
    pub(super) fn put_back(mut self) {
        if self.wire.is_idle() {
            self.pool.put(self.worker, self.wire);
        }
    }
}

pub(super) fn classify(error: &hyper::Error) -> Fault {
    use io::ErrorKind::{HostUnreachable, NetworkUnreachable, TimedOut};
    let io = error
        .source()
        .and_then(|source| source.downcast_ref::<io::Error>());
    match io.map(io::Error::kind) {
        Some(TimedOut | HostUnreachable | NetworkUnreachable) => Fault::Vanished,
        _ if error.is_parse() => Fault::Unusable("something that is not HTTP"),
        _ => Fault::Closed,
    }
}
