//! Answers `pdproxy probe` on a Unix socket that is named after this process.
//!
//! During a rolling update two pods share the node's ports, so an HTTP probe could reach either
//! one. This socket reaches only the process that was started with the given `--instance`.

use std::{
    io,
    os::{linux::net::SocketAddrExt, unix::net},
    sync::Arc,
    time::Duration,
};

use anyhow::{Context, Result};
use tokio::{io::AsyncWriteExt, net::UnixListener};

use super::takeover;
use crate::server::Server;

pub(crate) const READY: &str = "ready";

pub(crate) fn address(name: &str) -> io::Result<net::SocketAddr> {
    net::SocketAddr::from_abstract_name(format!("pdproxy/instance/{name}"))
}

pub(crate) fn bind(name: &str) -> Result<UnixListener> {
    let bind = || takeover::listen(net::UnixListener::bind_addr(&address(name)?)?);
    bind().with_context(|| {
        format!("--instance {name}: the name is too long, or another process has it")
    })
}

pub(crate) async fn answer(listener: UnixListener, server: Arc<Server>) {
    loop {
        match listener.accept().await {
            // The answer is short and the socket's buffer is empty, so this write never waits.
            Ok((mut stream, _)) => {
                let answer = server.unready_reason().unwrap_or_else(|| READY.to_owned());
                let _ = stream.write_all(answer.as_bytes()).await;
            }
            Err(_) => tokio::time::sleep(Duration::from_millis(50)).await,
        }
    }
}
