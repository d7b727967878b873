//! The body of a worker's answer, which owns the connection that it arrives on.

use std::{
    future::poll_fn,
    pin::Pin,
    task::{Context, Poll, Waker},
};

use bytes::{Bytes, BytesMut};
use hyper::body::{Body, Incoming};

use super::{Connection, connection::classify};
use crate::{error::Fault, telemetry::span::Span};

pub(crate) struct Reply {
    body: Incoming,
    /// `None` once the body has ended.
    connection: Option<Connection>,
    span: Option<Box<Span>>,
}

impl Reply {
    pub(super) fn new(body: Incoming, connection: Connection, span: Option<Box<Span>>) -> Self {
        let connection = Some(connection);
        Self {
            body,
            connection,
            span,
        }
    }

    /// Changes the leg's span, if it has one.
    pub fn trace(&mut self, change: impl FnOnce(&mut Span)) {
        self.span.as_deref_mut().map(change);
    }

    pub fn has_ended(&self) -> bool {
        self.connection.is_none()
    }

    /// Reads the socket only when polled, so the reader's pace holds the worker back.
    pub fn poll_data(&mut self, cx: &mut Context<'_>) -> Poll<Option<Result<Bytes, Fault>>> {
        let mut driven = false;
        while let Some(connection) = &mut self.connection {
            // Only driving can fill the body, so it needs no waker of its own.
            let unwoken = &mut Context::from_waker(Waker::noop());
            match Pin::new(&mut self.body).poll_frame(unwoken) {
                Poll::Ready(Some(Ok(frame))) => match frame.into_data() {
                    Ok(data) => {
                        // Whoever knows the length will not ask again.
                        if self.body.is_end_stream() {
                            self.finish();
                        }
                        return Poll::Ready(Some(Ok(data)));
                    }
                    Err(_trailers) => driven = false,
                },
                Poll::Ready(Some(Err(error))) => {
                    self.connection = None;
                    return Poll::Ready(Some(Err(classify(&error))));
                }
                Poll::Ready(None) => self.finish(),
                Poll::Pending if !driven && connection.wire.drive() => driven = true,
                Poll::Pending => return connection.wire.wait(cx),
            }
        }
        Poll::Ready(None)
    }

    fn finish(&mut self) {
        if let Some(connection) = self.connection.take() {
            connection.put_back();
        }
    }

    pub async fn next(&mut self) -> Option<Result<Bytes, Fault>> {
        poll_fn(|cx| self.poll_data(cx)).await
    }

    /// Reads to the end, or until more than `limit` bytes have come: see [`Self::has_ended`].
    pub async fn read_up_to(&mut self, limit: usize) -> Result<Bytes, Fault> {
        let mut whole = BytesMut::new();
        while whole.len() <= limit
            && let Some(data) = self.next().await
        {
            whole.extend_from_slice(&data?);
        }
        Ok(whole.freeze())
    }
}
