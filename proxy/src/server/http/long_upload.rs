//! Reads a long body from the socket straight into its own buffer.
//!
//! hyper would read it in small pieces, each of which would then be copied. So its connection is dropped
//! once it has parsed the head. A new one writes the response, to a short stand-in for the request.

use std::{cell::RefCell, future::poll_fn, rc::Rc, task::Poll};

use futures_util::FutureExt;
use http_body_util::BodyExt;
use hyper::{
    Method, Request, Response,
    body::{Body, Incoming},
    header::EXPECT,
};
use tokio::io::{AsyncRead, AsyncReadExt};

use super::{client_io::ClientIo, detached::Detachable};
use crate::{
    request::{ClientBody, Upload},
    server::{Ends, Shard},
};

/// A shorter body saves less than the second connection costs.
const MIN_LENGTH: u64 = 32 << 10;

/// A client that expects `100 Continue` is left to hyper, which sends that.
pub(super) fn is_long(request: &Request<Incoming>) -> bool {
    request.body().size_hint().lower() >= MIN_LENGTH
        && request.method() == Method::POST
        && !request.headers().contains_key(EXPECT)
        && Detachable::for_request(request).is_some()
}

/// Serves a request up to its response's head, and leaves a stand-in for it as the client's next input.
/// Returns `None` if the client leaves.
pub(super) async fn serve<T: AsyncRead + Unpin + 'static>(
    shard: &Shard,
    ends: Ends,
    mut client: ClientIo<T>,
    mut request: Request<Incoming>,
) -> Option<(ClientIo<T>, Response<ClientBody>)> {
    let asks_to_close = Detachable::for_request(&request)?.is_last;
    let length = request.body().size_hint().lower();
    client.put_back(&already_read(request.body_mut()));
    let body = Rc::new(RefCell::new(client.take(length)));
    let request = request.map(|_| Upload::Socket(body.clone()));
    let mut handling = shard.server.routes.handle(shard, ends, request);
    let response = poll_fn(|cx| {
        if let Poll::Ready(response) = handling.poll_unpin(cx) {
            return Poll::Ready(Some(response));
        }
        let mut body = body.borrow_mut();
        match body.limit() {
            0 => body.get_mut().poll_closed(cx).map(|()| None),
            _ => Poll::Pending,
        }
    })
    .await?;
    drop(handling);

    let body = Rc::into_inner(body)?.into_inner();
    // hyper must know of any unread rest, so that it does not take that for the next request.
    let (unread, close) = (
        body.limit(),
        if asks_to_close {
            "connection: close\r\n"
        } else {
            ""
        },
    );
    let mut client = body.into_inner();
    client
        .put_back(format!("POST / HTTP/1.1\r\ncontent-length: {unread}\r\n{close}\r\n").as_bytes());
    Some((client, response))
}

/// The start of the body, which hyper has taken out of its buffer.
fn already_read(body: &mut Incoming) -> Vec<u8> {
    let mut start = Vec::new();
    while let Some(Some(Ok(frame))) = body.frame().now_or_never() {
        start.extend_from_slice(&frame.into_data().unwrap_or_default());
    }
    start
}
