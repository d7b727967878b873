//! Opens connections to workers. It looks up the name, sets the socket options that detect a
//! vanished host, has the kernel count the traffic, and adds TLS where the worker has it.

use std::{io, net::SocketAddr, sync::Arc, time::Duration};

use rustix::io::Errno;
use rustls::pki_types::ServerName;
use socket2::{SockRef, TcpKeepalive};
use tokio::{
    net::{TcpSocket, TcpStream},
    time::timeout,
};
use tokio_util::either::Either;

use super::{addresses, names, user_timeout::VANISHED_AFTER};
use crate::{
    error::{Fault, LegError},
    fleet::Worker,
    kernel::CountedSocket,
    net::{Endpoint, Host, check_worker_ip, networks},
    upstream::{Tls, connection::HttpConnection, redirected::RedirectedStream},
};

/// Leaves room for one lost SYN, which is sent again after a second.
pub(crate) const CONNECT_TIMEOUT: Duration = Duration::from_secs(3);

/// We send nothing during a stream, so only keep-alives give the host something to acknowledge.
const KEEPALIVE: TcpKeepalive = TcpKeepalive::new()
    .with_time(Duration::from_secs(4))
    .with_interval(Duration::from_secs(2));

pub(crate) async fn open(worker: &Arc<Worker>, tls: &Tls) -> Result<Box<HttpConnection>, LegError> {
    let spec = &worker.spec;
    let Endpoint { host, port, .. } = &spec.endpoint;
    let open = async {
        let (stream, counted) = tcp(host, *port, spec.must_be_private, Some(worker)).await?;
        if let Ok(address) = stream.peer_addr() {
            worker.reached_at(address);
        }
        if !spec.endpoint.tls {
            let stream = match counted.as_ref().and_then(|counted| counted.budget) {
                Some(budget) => Either::Right(Either::Left(RedirectedStream {
                    tcp: stream,
                    budget,
                })),
                None => Either::Left(stream),
            };
            return Ok(HttpConnection::over(stream, worker, counted));
        }
        let name = ServerName::try_from(host.to_string())
            .map_err(|error| Fault::Handshake.caused_by(error))?;
        let handshake = tls.connector_for(spec.role).connect(name, stream).await;
        let stream = handshake.map_err(|error| Fault::Handshake.caused_by(error))?;
        let stream = Either::Right(Either::Right(Box::new(stream)));
        Ok(HttpConnection::over(stream, worker, counted))
    };
    let opened = timeout(CONNECT_TIMEOUT, open).await;
    opened.map_err(|_| Fault::Unreachable(io::ErrorKind::TimedOut))?
}

/// Connects to any of the host's addresses. The caller bounds the wait.
pub(crate) async fn tcp(
    host: &Host,
    port: u16,
    must_be_private: bool,
    counted_for: Option<&Worker>,
) -> Result<(TcpStream, Option<CountedSocket>), LegError> {
    let addresses = match host {
        Host::Ip(ip) => vec![SocketAddr::new(*ip, port)],
        Host::Name(name) => {
            let found = names::resolve(name).await;
            let found = found.map_err(|error| classify(&error, Fault::Unresolved).caused_by(error));
            let mut addresses = found?.to_vec();
            for address in &mut addresses {
                address.set_port(port);
            }
            addresses
        }
    };
    let allowed = addresses
        .into_iter()
        .filter(|address| check_worker_ip(address.ip()).is_ok())
        .filter(|address| !must_be_private || networks::is_private(address.ip()));
    let connected =
        addresses::connect_to_any(allowed, |address| connect(address, counted_for)).await;
    connected.map_err(|error| match error {
        Some(error) => classify(&error, Fault::Unreachable(error.kind())).caused_by(error),
        None => Fault::Unresolved.into(),
    })
}

/// `None` if the host neither accepts nor refuses, as behind a firewall.
pub(crate) async fn listens(host: &Host, port: u16) -> Option<bool> {
    let connected = timeout(CONNECT_TIMEOUT, tcp(host, port, false, None));
    match connected.await.ok()? {
        Ok(_) => Some(true),
        Err(error) => error.fault.is_refusal().then_some(false),
    }
}

/// Separates the proxy's own lack of sockets, which is not the worker's fault, from `otherwise`.
fn classify(error: &io::Error, otherwise: Fault) -> Fault {
    match Errno::from_io_error(error) {
        Some(Errno::MFILE | Errno::NFILE | Errno::NOBUFS | Errno::NOMEM | Errno::ADDRNOTAVAIL) => {
            Fault::NoSockets
        }
        _ => otherwise,
    }
}

async fn connect(
    address: SocketAddr,
    counted_for: Option<&Worker>,
) -> io::Result<(TcpStream, Option<CountedSocket>)> {
    let socket = match address {
        SocketAddr::V4(_) => TcpSocket::new_v4()?,
        SocketAddr::V6(_) => TcpSocket::new_v6()?,
    };
    let options = SockRef::from(&socket);
    options.set_tcp_nodelay(true)?;
    options.set_tcp_keepalive(&KEEPALIVE)?;
    options.set_tcp_user_timeout(Some(VANISHED_AFTER))?;
    let counted = counted_for.and_then(|worker| {
        worker
            .traffic
            .as_ref()?
            .count(options, !worker.spec.endpoint.tls)
    });
    Ok((socket.connect(address).await?, counted))
}
