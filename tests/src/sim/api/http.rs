//! The simulated worker's HTTP listener, which counts every byte.

use std::{
    io::{self, IoSlice},
    pin::{Pin, pin},
    rc::Rc,
    task::{Context, Poll, Waker, ready},
    time::Duration,
};

use futures_util::future::{Either as Race, select};
use hyper::{server::conn::http1, service::service_fn};
use hyper_util::rt::{TokioIo, TokioTimer};
use tokio::{
    io::{AsyncRead, AsyncWrite, ReadBuf},
    net::{TcpListener, TcpStream},
    task::JoinSet,
};
use tokio_rustls::TlsAcceptor;
use tokio_util::either::Either;

use crate::sim::{Fault, bind, engine::Engine, routes};

/// As uvicorn's.
const KEEP_ALIVE: Duration = Duration::from_secs(5);

pub(crate) async fn serve(engine: Rc<Engine>, first: TcpListener) -> io::Result<()> {
    let mut listener = Some(first);
    let mut connections = JoinSet::new();
    loop {
        if engine.has(Fault::Refuse) {
            listener = None;
            connections.abort_all();
        } else if engine.has(Fault::Terminate) {
            listener = None;
        } else if listener.is_none() {
            listener = Some(bind(engine.config.address())?);
        }
        engine
            .shared
            .listening
            .send_if_modified(|was| std::mem::replace(was, listener.is_some()) != *was);
        let accept = async {
            match &listener {
                Some(listener) => listener.accept().await,
                None => std::future::pending().await,
            }
        };
        tokio::select! {
            Ok((stream, _)) = accept => drop(connections.spawn_local(connection(engine.clone(), stream))),
            Some(_) = connections.join_next() => {}
            () = engine.shared.faults_changed.notified() => engine.stalled.take().into_iter().for_each(Waker::wake),
        }
    }
}

/// Mooncake's bootstrap server, which stays up when the API server refuses connections.
pub(crate) async fn serve_bootstrap(engine: Rc<Engine>, listener: TcpListener) {
    while let Ok((stream, _)) = listener.accept().await {
        tokio::task::spawn_local(connection(engine.clone(), stream));
    }
}

async fn connection(engine: Rc<Engine>, stream: TcpStream) -> io::Result<()> {
    stream.set_nodelay(true)?;
    engine.shared.observed.connections.add(1);
    let mut listening = engine.shared.listening.subscribe();
    let terminated = listening.wait_for(|&listens| !listens && engine.has(Fault::Terminate));
    let mut terminated = pin!(terminated);
    // uvicorn's keep-alive begins only after an answer, and hyper's at once.
    if !engine.config.closes_unused
        && let Race::Right(_) = select(pin!(stream.peek(&mut [0])), terminated.as_mut()).await
    {
        return Ok(());
    }
    let counted = Counted {
        stream,
        engine: engine.clone(),
    };
    let io = match engine.config.tls.clone() {
        Some(tls) => Either::Left(Box::new(TlsAcceptor::from(tls).accept(counted).await?)),
        None => Either::Right(counted),
    };
    let service = service_fn(|request| routes::serve(engine.clone(), request));
    let mut http = http1::Builder::new();
    http.timer(TokioTimer::new())
        .header_read_timeout(KEEP_ALIVE);
    let mut served = pin!(http.serve_connection(TokioIo::new(io), service));
    if let Race::Left((result, _)) = select(served.as_mut(), terminated).await {
        return result.map_err(io::Error::other);
    }
    served.as_mut().graceful_shutdown();
    served.await.map_err(io::Error::other)
}

struct Counted {
    stream: TcpStream,
    engine: Rc<Engine>,
}

impl Counted {
    fn poll_awake(&self, cx: &Context<'_>) -> Poll<()> {
        if !self.engine.has(Fault::Stalled) {
            return Poll::Ready(());
        }
        self.engine.stalled.borrow_mut().push(cx.waker().clone());
        Poll::Pending
    }
}

impl AsyncRead for Counted {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        ready!(self.poll_awake(cx));
        let before = buffer.filled().len();
        ready!(Pin::new(&mut self.stream).poll_read(cx, buffer))?;
        self.engine
            .shared
            .observed
            .bytes_received
            .add((buffer.filled().len() - before) as u64);
        Poll::Ready(Ok(()))
    }
}

impl AsyncWrite for Counted {
    fn poll_write(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        self.poll_write_vectored(cx, &[IoSlice::new(bytes)])
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        slices: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        ready!(self.poll_awake(cx));
        let written = ready!(Pin::new(&mut self.stream).poll_write_vectored(cx, slices))?;
        self.engine.shared.observed.bytes_sent.add(written as u64);
        Poll::Ready(Ok(written))
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_shutdown(cx)
    }
}
