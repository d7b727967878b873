//! Where the bytes of a request's body come from.

use std::{
    cell::RefCell,
    pin::{Pin, pin},
    rc::Rc,
    task::{Context, Poll, ready},
};

use bytes::BufMut;
use hyper::body::{Body, Incoming};
use tokio::io::{AsyncRead, AsyncReadExt, Take};

use crate::{error::Error, util::bytes_per_turn};

/// A request's body, until it has been read.
pub(crate) enum Upload {
    Frames(Incoming),
    Socket(Rc<RefCell<dyn SizedRead>>),
    Read,
}

pub(crate) trait SizedRead: AsyncRead + Unpin {
    fn bytes_left(&self) -> u64;
}

impl<T: AsyncRead + Unpin> SizedRead for Take<T> {
    fn bytes_left(&self) -> u64 {
        self.limit()
    }
}

impl Upload {
    /// If so, the connection cannot be used for another request.
    pub fn has_unread_bytes(&self) -> bool {
        match self {
            Self::Frames(body) => !body.is_end_stream(),
            _ => self.announced_length() > 0,
        }
    }

    /// It is 0 for a body in chunks.
    pub(super) fn announced_length(&self) -> usize {
        let length = match self {
            Self::Frames(body) => body.size_hint().lower(),
            Self::Socket(socket) => socket.borrow().bytes_left(),
            Self::Read => 0,
        };
        length.try_into().unwrap_or(usize::MAX)
    }

    pub(super) fn poll_append(
        &mut self,
        cx: &mut Context<'_>,
        bytes: &mut Vec<u8>,
    ) -> Poll<Result<(), Error>> {
        let broken = || Error::BadRequest("the request body is cut short or badly chunked".into());
        match self {
            Self::Frames(body) => match ready!(Pin::new(body).poll_frame(cx)) {
                // A slice of hyper's read buffer would keep all of that buffer alive.
                Some(Ok(frame)) => bytes.extend_from_slice(&frame.into_data().unwrap_or_default()),
                Some(Err(_)) => return Poll::Ready(Err(broken())),
                None => *self = Self::Read,
            },
            Self::Socket(socket) => {
                let (turn, mut socket) = (bytes_per_turn(bytes.len()), &mut *socket.borrow_mut());
                let read = ready!(pin!((&mut socket).read_buf(&mut bytes.limit(turn))).poll(cx));
                if !matches!(read, Ok(1..)) {
                    return Poll::Ready(Err(broken()));
                }
            }
            Self::Read => {}
        }
        Poll::Ready(Ok(()))
    }
}
