//! The body of a response, whether it comes from one worker or from several.

use std::{
    cell::RefCell,
    future::poll_fn,
    pin::Pin,
    rc::Rc,
    task::{Context, Poll, ready},
};

use bytes::Bytes;
use futures_util::{StreamExt, stream::LocalBoxStream};
use hyper::body::{Body, Frame, SizeHint};

use crate::{error::Fault, generation::RelayedBody, stream::Meter};

pub(crate) enum ResponseBody {
    Relayed(RelayedBody),
    /// The events of a stream that may be resumed, or that merges others.
    Composed(LocalBoxStream<'static, Bytes>),
    /// Either of those, read by a meter on its way.
    Metered(Box<ResponseBody>, Rc<RefCell<Meter>>),
}

impl ResponseBody {
    pub(super) fn metered(self, meter: Option<Rc<RefCell<Meter>>>) -> Self {
        match (meter, self.whole()) {
            (None, _) => self,
            (Some(meter), None) => Self::Metered(Box::new(self), meter),
            (Some(meter), Some(whole)) => {
                meter.borrow_mut().read_whole(whole);
                self
            }
        }
    }

    pub async fn next(&mut self) -> Option<Result<Bytes, Fault>> {
        poll_fn(|cx| self.poll_data(cx)).await
    }

    fn poll_data(&mut self, cx: &mut Context<'_>) -> Poll<Option<Result<Bytes, Fault>>> {
        match self {
            Self::Relayed(body) => body.poll_data(cx),
            Self::Composed(events) => events.poll_next_unpin(cx).map(|events| events.map(Ok)),
            Self::Metered(body, meter) => body.poll_metered(meter, cx),
        }
    }

    fn poll_metered(
        &mut self,
        meter: &RefCell<Meter>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Bytes, Fault>>> {
        loop {
            let data = match ready!(self.poll_data(cx)) {
                Some(Ok(data)) => data,
                end => return Poll::Ready(end),
            };
            if matches!(self, Self::Relayed(body) if !body.answer.is_event_stream()) {
                meter.borrow_mut().read_piece(&data);
                return Poll::Ready(Some(Ok(data)));
            }
            let events = meter.borrow_mut().pass_events(data);
            if !events.is_empty() {
                return Poll::Ready(Some(Ok(events)));
            }
        }
    }

    fn whole(&self) -> Option<&[u8]> {
        match self {
            Self::Relayed(body) => body.answer.whole(),
            Self::Composed(_) | Self::Metered(..) => None,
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
