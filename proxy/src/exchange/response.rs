//! The body of a response, whether it comes from one worker or from several.

use std::{
    future::poll_fn,
    pin::Pin,
    task::{Context, Poll},
};

use bytes::Bytes;
use futures_util::{StreamExt, stream::LocalBoxStream};
use hyper::body::{Body, Frame, SizeHint};

use super::relayed::RelayedBody;
use crate::error::Fault;

pub(crate) enum ResponseBody {
    Relayed(RelayedBody),
    /// The events of a stream that may be resumed, or that merges others.
    Composed(LocalBoxStream<'static, Bytes>),
}

impl ResponseBody {
    pub(super) async fn next(&mut self) -> Option<Result<Bytes, Fault>> {
        poll_fn(|cx| self.poll_data(cx)).await
    }

    fn poll_data(&mut self, cx: &mut Context<'_>) -> Poll<Option<Result<Bytes, Fault>>> {
        match self {
            Self::Relayed(body) => body.poll_data(cx),
            Self::Composed(events) => events.poll_next_unpin(cx).map(|events| events.map(Ok)),
        }
    }

    fn whole(&self) -> Option<&[u8]> {
        match self {
            Self::Relayed(body) => body.answer.whole(),
            Self::Composed(_) => None,
        }
    }
}

impl Body for ResponseBody {
    type Data = Bytes;
    /// An error cuts the client's connection. For a body that is not an event stream,
    /// that is the only way left to say that it is incomplete.
    type Error = Fault;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, Fault>>> {
        self.poll_data(cx).map_ok(Frame::data)
    }

    fn is_end_stream(&self) -> bool {
        self.whole().is_some_and(<[u8]>::is_empty)
    }

    fn size_hint(&self) -> SizeHint {
        let length = self.whole().map(|whole| whole.len() as u64);
        length.map(SizeHint::with_exact).unwrap_or_default()
    }
}
