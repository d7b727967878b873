//! Opens a connection to a worker: counted by the kernel, with TLS where the worker has it.

use std::{
    io,
    net::SocketAddr,
    path::Path,
    sync::{Arc, OnceLock},
    time::Duration,
};

use anyhow::Context;
use rustls::{
    ClientConfig, RootCertStore,
    pki_types::{CertificateDer, ServerName, pem::PemObject},
};
use socket2::{SockRef, TcpKeepalive};
use tokio::{
    net::{TcpSocket, TcpStream, lookup_host},
    time::timeout,
};
use tokio_rustls::TlsConnector;
use tokio_util::either::Either;
use tracing::debug;

use super::connection::HttpConnection;
use crate::{
    endpoint::{Host, check_worker_ip},
    error::Fault,
    fleet::Worker,
    kernel::{CountedSocket, WorkerCounter},
};

/// Leaves room for one lost SYN, which is sent again after a second.
pub(super) const CONNECT_TIMEOUT: Duration = Duration::from_secs(3);

/// A host that has acknowledged nothing for this long is gone. Keep-alives give a stream that only
/// receives something to be acknowledged.
const VANISHED_AFTER: Duration = Duration::from_secs(10);
const KEEPALIVE: TcpKeepalive = TcpKeepalive::new()
    .with_time(Duration::from_secs(4))
    .with_interval(Duration::from_secs(2));

/// The authorities that workers' certificates must come from.
#[derive(Default)]
pub(crate) struct Tls(OnceLock<TlsConnector>);

impl Tls {
    pub fn trusting(authorities: Option<&Path>) -> anyhow::Result<Self> {
        let Some(path) = authorities else {
            return Ok(Self::default());
        };
        let read = || {
            let mut roots = RootCertStore::empty();
            for certificate in CertificateDer::pem_file_iter(path)? {
                roots.add(certificate?)?;
            }
            anyhow::ensure!(!roots.is_empty(), "it holds no PEM certificate");
            Ok(Self(connector(roots).into()))
        };
        read().with_context(|| format!("--worker-ca-path: cannot use {}", path.display()))
    }

    /// The system's authorities are read only if some worker needs them.
    fn connector(&self) -> &TlsConnector {
        self.0.get_or_init(|| {
            let mut roots = RootCertStore::empty();
            roots.add_parsable_certificates(rustls_native_certs::load_native_certs().certs);
            connector(roots)
        })
    }
}

fn connector(roots: RootCertStore) -> TlsConnector {
    let config = ClientConfig::builder_with_provider(crate::crypto_provider())
        .with_safe_default_protocol_versions()
        .expect("ring supports the default versions")
        .with_root_certificates(roots);
    Arc::new(config.with_no_client_auth()).into()
}

pub(super) async fn open(worker: &Worker, tls: &Tls) -> Result<Box<HttpConnection>, Fault> {
    let endpoint = &worker.spec.endpoint;
    let open = async {
        let connected = tcp(&endpoint.host, endpoint.port, worker.traffic.as_ref()).await;
        let (stream, counted) = connected.map_err(|error| Fault::connecting(&error))?;
        if let Ok(address) = stream.peer_addr() {
            worker.reached_at(address);
        }
        if !endpoint.tls {
            return HttpConnection::over(Either::Left(stream), counted).await;
        }
        let name = ServerName::try_from(endpoint.host.to_string()).map_err(|_| Fault::Handshake)?;
        let stream = tls
            .connector()
            .connect(name, stream)
            .await
            .map_err(|error| {
                debug!("TLS handshake with {endpoint} failed: {error}");
                Fault::Handshake
            })?;
        HttpConnection::over(Either::Right(Box::new(stream)), counted).await
    };
    let timed_out = Err(Fault::Unreachable(io::ErrorKind::TimedOut));
    timeout(CONNECT_TIMEOUT, open).await.unwrap_or(timed_out)
}

/// Tries each of the host's addresses. A name is looked up anew for every connection.
pub(super) async fn tcp(
    host: &Host,
    port: u16,
    counter: Option<&Arc<WorkerCounter>>,
) -> io::Result<(TcpStream, Option<CountedSocket>)> {
    let addresses = match host {
        Host::Ip(ip) => vec![SocketAddr::new(*ip, port)],
        Host::Name(name) => lookup_host((&**name, port)).await?.collect(),
    };
    let mut result = Err(io::ErrorKind::HostUnreachable.into());
    for address in addresses {
        if result.is_err() && check_worker_ip(address.ip()).is_ok() {
            result = connect(address, counter).await;
        }
    }
    result
}

async fn connect(
    address: SocketAddr,
    counter: Option<&Arc<WorkerCounter>>,
) -> io::Result<(TcpStream, Option<CountedSocket>)> {
    let socket = match address {
        SocketAddr::V4(_) => TcpSocket::new_v4()?,
        SocketAddr::V6(_) => TcpSocket::new_v6()?,
    };
    let options = SockRef::from(&socket);
    options.set_tcp_nodelay(true)?;
    options.set_tcp_keepalive(&KEEPALIVE)?;
    options.set_tcp_user_timeout(Some(VANISHED_AFTER))?;
    let counted = counter.and_then(|counter| counter.count(options));
    Ok((socket.connect(address).await?, counted))
}
