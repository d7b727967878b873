//! One request's use of a connection, from leaving the pool until it goes back.
//!
//! The body of the answer owns the connection. Reading the body to its end returns the connection
//! to the pool, and dropping it earlier closes the connection, which aborts the request in vLLM.

use std::{
    future::poll_fn,
    rc::Rc,
    task::{Context, Poll, ready},
};

use bytes::Bytes;
use hyper::Response;

use super::{connection::HttpConnection, http1::WireRequest, pool::IdleConnections};
use crate::{
    error::{Fault, LegError},
    observe::Span,
    util::spare_buffers,
};

/// A connection that is ready for a request.
pub(crate) struct Connection {
    pub(super) http: Box<HttpConnection>,
    pub(super) pool: Rc<IdleConnections>,
}

impl Connection {
    /// The span ends when the reply is dropped.
    pub async fn send(
        mut self,
        request: WireRequest,
        mut span: Option<Box<Span>>,
    ) -> Result<Response<Reply>, LegError> {
        let result = self.http.send(request).await;
        if let Some(span) = &mut span {
            match result.as_ref().map(Response::status) {
                Ok(status) if status.is_server_error() => span.fail(Fault::Status(status)),
                Ok(status) => span.number("http.response.status_code", status.as_u16()),
                Err(error) => span.fail(error.fault),
            }
        }
        Ok(result?.map(|()| Reply {
            connection: Some(self),
            span,
        }))
    }
}

/// The body of a worker's answer.
pub(crate) struct Reply {
    /// `None` once the body has ended or failed.
    connection: Option<Connection>,
    span: Option<Box<Span>>,
}

impl Reply {
    /// Marks the leg's span as failed, if the request is traced.
    pub fn trace_failure(&mut self, fault: Fault) {
        if let Some(span) = &mut self.span {
            span.fail(fault);
        }
    }

    pub fn has_ended(&self) -> bool {
        self.connection.is_none()
    }

    /// Reads the socket only when polled, so a slow reader holds the worker back.
    pub fn poll_data(&mut self, cx: &mut Context<'_>) -> Poll<Option<Result<Bytes, LegError>>> {
        self.poll_with(|http| http.poll_data(cx))
    }

    fn poll_with<T>(
        &mut self,
        read: impl FnOnce(&mut HttpConnection) -> Poll<Option<Result<T, LegError>>>,
    ) -> Poll<Option<Result<T, LegError>>> {
        let Some(connection) = &mut self.connection else {
            return Poll::Ready(None);
        };
        let next = ready!(read(&mut connection.http));
        match next {
            Some(Err(_)) => self.connection = None,
            Some(Ok(_)) if !connection.http.has_ended() => {}
            // A reader that knows the body's length does not ask again after the last byte.
            Some(Ok(_)) | None => {
                if let Some(Connection { http, pool }) = self.connection.take() {
                    pool.put(http);
                }
            }
        }
        Poll::Ready(next)
    }

    pub async fn next(&mut self) -> Option<Result<Bytes, LegError>> {
        poll_fn(|cx| self.poll_data(cx)).await
    }

    /// Reads to the end, or until more than `limit` bytes have come. [`Self::has_ended`] tells which.
    pub async fn read_up_to(&mut self, limit: usize) -> Result<Bytes, LegError> {
        let left = (self.connection.as_ref()).and_then(|connection| connection.http.bytes_left());
        let mut whole = spare_buffers::take(left.unwrap_or(0).min(limit));
        self.append_up_to(limit, &mut whole).await?;
        Ok(spare_buffers::share(whole))
    }

    /// The same into a buffer, whose earlier bytes count too.
    pub async fn append_up_to(
        &mut self,
        limit: usize,
        whole: &mut Vec<u8>,
    ) -> Result<(), LegError> {
        while whole.len() <= limit && !self.has_ended() {
            let appended = poll_fn(|cx| self.poll_with(|http| http.poll_append(cx, whole)));
            appended.await.transpose()?;
        }
        Ok(())
    }

    /// The same, but gives each piece to `take` as it comes.
    pub async fn read_pieces(
        &mut self,
        limit: usize,
        mut take: impl FnMut(&[u8]),
    ) -> Result<(), LegError> {
        let mut length = 0;
        while length <= limit
            && let Some(piece) = self.next().await.transpose()?
        {
            length += piece.len();
            take(&piece);
        }
        Ok(())
    }
}
