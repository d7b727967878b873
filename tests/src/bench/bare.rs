//! What the two bare relays have in common.

use std::{io, net::SocketAddr};

use mio::{
    Interest, Poll, Token,
    net::{TcpListener, TcpStream},
};
use socket2::{Domain, Socket, Type};

pub const LISTENER: Token = Token(usize::MAX);

/// Accepted connections inherit `TCP_NODELAY`.
pub fn listen(address: SocketAddr) -> io::Result<(Poll, TcpListener)> {
    let socket = Socket::new(
        Domain::for_address(address),
        Type::STREAM.nonblocking(),
        None,
    )?;
    socket.set_reuse_address(true)?;
    socket.set_tcp_nodelay(true)?;
    socket.bind(&address.into())?;
    socket.listen(65_535)?;
    let (poll, mut listener) = (Poll::new()?, TcpListener::from_std(socket.into()));
    poll.registry()
        .register(&mut listener, LISTENER, Interest::READABLE)?;
    Ok((poll, listener))
}

pub fn connect(worker: SocketAddr) -> io::Result<TcpStream> {
    let stream = TcpStream::connect(worker)?;
    stream.set_nodelay(true)?;
    Ok(stream)
}

/// Takes a write to a full socket as one of no bytes.
pub fn unless_full(written: io::Result<usize>) -> io::Result<usize> {
    match written {
        Err(error) if error.kind() == io::ErrorKind::WouldBlock => Ok(0),
        written => written,
    }
}
