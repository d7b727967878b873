//! Writes a request to a worker. A large one goes in turns with the shard's other sockets.

use std::{
    io,
    pin::{Pin, pin},
    task::{Context, Poll, ready},
};

use bytes::Buf;
use tokio::io::{AsyncWrite, AsyncWriteExt};

use super::http1::Encoded;
use crate::util::{NextTurn, bytes_per_turn};

pub(super) struct Outgoing {
    unsent: Encoded,
    /// The bytes that may still be written in this turn.
    allowance: usize,
    next_turn: Option<NextTurn>,
}

impl Outgoing {
    pub fn new(unsent: Encoded) -> Self {
        Self {
            allowance: bytes_per_turn(unsent.remaining()),
            unsent,
            next_turn: None,
        }
    }

    /// Ready once the kernel has all of the request.
    pub fn poll_write(
        &mut self,
        to: &mut (impl AsyncWrite + Unpin),
        cx: &mut Context<'_>,
    ) -> Poll<io::Result<()>> {
        while self.unsent.has_remaining() {
            if self.allowance == 0 {
                let next_turn = self.next_turn.get_or_insert_with(NextTurn::new);
                ready!(Pin::new(next_turn).poll(cx));
                (self.allowance, self.next_turn) = (bytes_per_turn(self.unsent.remaining()), None);
            }
            let mut allowed = Buf::take(&mut self.unsent, self.allowance);
            match ready!(pin!(to.write_buf(&mut allowed)).poll(cx))? {
                0 => return Poll::Ready(Err(io::ErrorKind::WriteZero.into())),
                written => self.allowance -= written,
            }
        }
        Pin::new(to).poll_flush(cx)
    }
}
