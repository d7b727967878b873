//! Response bodies, written by an async function at the pace of the connection.

use std::{
    cell::Cell,
    future::poll_fn,
    io,
    pin::Pin,
    rc::Rc,
    task::{Context, Poll},
};

use bytes::Bytes;
use futures_util::future::LocalBoxFuture;
use http_body_util::{BodyExt, Either, Full};
use hyper::{
    Response, StatusCode,
    body::{Body, Frame},
    header::{CONTENT_TYPE, HeaderValue},
};
use serde_json::Value;

use crate::sim::output::error_json;

pub(crate) type Reply = Response<Either<Full<Bytes>, Written>>;

/// Ends a request by closing its connection.
pub(crate) fn hang_up() -> io::Error {
    io::Error::other("a simulated fault")
}

fn typed<B>(status: StatusCode, content_type: &'static str, body: B) -> Response<B> {
    let mut reply = Response::new(body);
    *reply.status_mut() = status;
    reply
        .headers_mut()
        .insert(CONTENT_TYPE, HeaderValue::from_static(content_type));
    reply
}

pub(crate) fn text(status: StatusCode, text: String) -> Reply {
    typed(status, "text/plain", Either::Left(text.into()))
}

pub(crate) fn json(value: &Value) -> Reply {
    json_text(value.to_string())
}

pub(crate) fn json_text(text: String) -> Reply {
    typed(
        StatusCode::OK,
        "application/json",
        Either::Left(text.into()),
    )
}

pub(crate) fn error(status: StatusCode, message: &str) -> Reply {
    let mut reply = json(&error_json(status.as_u16(), message));
    *reply.status_mut() = status;
    reply
}

pub(crate) fn written<F>(content_type: &'static str, write: impl FnOnce(Writer) -> F) -> Reply
where
    F: Future<Output = io::Result<()>> + 'static,
{
    let slot = Rc::new(Cell::new(None));
    let writing = Box::pin(write(Writer(slot.clone())));
    typed(
        StatusCode::OK,
        content_type,
        Either::Right(Written { slot, writing }),
    )
}

/// Closes the connection after this many bytes of a written body.
pub(crate) fn cut_after(reply: Reply, limit: Option<usize>) -> Reply {
    let Some(mut left) = limit else { return reply };
    let (head, mut body) = reply.into_parts();
    let cut = written("", async move |out| {
        while let Some(Ok(frame)) = body.frame().await {
            let data = frame.into_data().unwrap_or_default();
            out.write(data.slice(..left.min(data.len()))).await;
            match left.checked_sub(data.len()) {
                Some(rest @ 1..) => left = rest,
                _ => break,
            }
        }
        out.cut().await
    });
    Response::from_parts(head, cut.into_body())
}

pub(crate) struct Writer(Rc<Cell<Option<Bytes>>>);

impl Writer {
    pub async fn write(&self, text: impl Into<Bytes>) {
        let mut unsent = Some(text.into()).filter(|bytes| !bytes.is_empty());
        poll_fn(|_| match unsent.take() {
            // The body hands the bytes on, and is polled again without a wake-up.
            Some(bytes) => {
                self.0.set(Some(bytes));
                Poll::Pending
            }
            None => Poll::Ready(()),
        })
        .await;
    }

    /// Closes the connection once hyper has had the chance to send what was written.
    pub async fn cut(&self) -> io::Result<()> {
        tokio::task::yield_now().await;
        Err(hang_up())
    }
}

pub(crate) struct Written {
    slot: Rc<Cell<Option<Bytes>>>,
    writing: LocalBoxFuture<'static, io::Result<()>>,
}

impl Body for Written {
    type Data = Bytes;
    type Error = io::Error;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<io::Result<Frame<Bytes>>>> {
        match (self.writing.as_mut().poll(cx), self.slot.take()) {
            (_, Some(bytes)) => Poll::Ready(Some(Ok(Frame::data(bytes)))),
            (ended, None) => ended.map(|result| result.err().map(Err)),
        }
    }
}
