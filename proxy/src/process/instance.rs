//! Answers `pdproxy probe` on a Unix socket that is named after this process.
//!
//! During a rolling update two pods share the node's ports, so an HTTP probe could reach either
//! one. This socket reaches only the process that was started with the given `--instance`.
//!
//! A process that has been replaced gives its successor's answer. Its pod keeps the node's address in
//! the Service, and it is the successor that gets the connections to that address.

use std::{
    cell::RefCell,
    io,
    os::{linux::net::SocketAddrExt, unix::net},
    rc::Rc,
    sync::Arc,
    time::Duration,
};

use anyhow::{Context, Result};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::UnixListener,
    time::timeout,
};

use crate::{cluster::takeover, server::Server};

pub(crate) const READY: &str = "ready";
pub(crate) const MAX_ANSWER: u64 = 4096;
/// Half of the time for which `pdproxy probe` waits.
const SUCCESSOR_TIMEOUT: Duration = Duration::from_secs(1);

/// The `--instance` of the process that has replaced this one.
pub(crate) type SuccessorName = Rc<RefCell<Option<String>>>;

pub(crate) fn address(name: &str) -> io::Result<net::SocketAddr> {
    net::SocketAddr::from_abstract_name(format!("pdproxy/instance/{name}"))
}

pub(crate) fn bind(name: &str) -> Result<UnixListener> {
    let bind = || takeover::listen(net::UnixListener::bind_addr(&address(name)?)?);
    bind().with_context(|| {
        format!("--instance {name}: the name is too long, or another process has it")
    })
}

pub(crate) async fn answer(listener: UnixListener, server: Arc<Server>, successor: SuccessorName) {
    loop {
        match listener.accept().await {
            // The answer is short and the socket's buffer is empty, so this write never waits.
            Ok((mut stream, _)) => {
                let successor = successor.borrow().clone();
                let answer = ask(successor).await.or_else(|| server.unready_reason());
                let answer = answer.unwrap_or_else(|| READY.to_owned());
                let _ = stream.write_all(answer.as_bytes()).await;
            }
            Err(_) => tokio::time::sleep(Duration::from_millis(50)).await,
        }
    }
}

/// Returns `None` if there is no such process, or if it does not answer.
async fn ask(name: Option<String>) -> Option<String> {
    let stream = takeover::connect(&address(&name?).ok()?).ok()?;
    let (mut stream, mut answer) = (stream.take(MAX_ANSWER), String::new());
    let length = timeout(SUCCESSOR_TIMEOUT, stream.read_to_string(&mut answer)).await;
    matches!(length, Ok(Ok(1..))).then_some(answer)
}
