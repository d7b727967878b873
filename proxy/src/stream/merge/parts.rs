//! Runs a request for each prompt of a list, and passes on their answers as they come.

use std::rc::Rc;

use bytes::Bytes;
use futures_util::{StreamExt, stream};
use hyper::{Response, http::response};
use tokio::sync::mpsc;
use tokio_util::task::AbortOnDropHandle;

use crate::{
    body::PromptList,
    error::{Error, Fault},
    generation::{Answer, Exchange, MAX_FAN_OUT, RelayedBody},
    request::{Input, headers},
    scheduler::Charge,
    stream::{events::Framer, resume},
};

pub(super) enum Piece {
    /// A part has been accepted. Its data follows.
    Head(Box<response::Parts>),
    /// Of the part with this index. In a stream, these are whole events.
    Data(usize, Bytes),
    /// A worker's refusal, or the proxy's error. It fails the whole list.
    Failed(Box<Result<Answer, Error>>),
}

/// Dropping this ends all parts.
pub(super) struct Parts {
    pub count: usize,
    /// How many choices each part has.
    pub choices: usize,
    pieces: mpsc::Receiver<Piece>,
    _task: AbortOnDropHandle<()>,
}

impl Parts {
    pub fn start(whole: &Exchange, request: Rc<Input>, list: PromptList) -> Self {
        let (count, choices) = (list.count(), list.choices);
        let ((sender, pieces), parent) = (mpsc::channel(1), whole.part("prompts"));
        // A task of their own lets hand-offs keep their deadlines while the client is slow to read.
        let task = whole.context.shared.work.spawn_local(async move {
            let run = async |index| {
                if let Err(failure) = run_part(&parent, &request, &list, index, &sender).await {
                    let _ = sender.send(Piece::Failed(failure)).await;
                }
            };
            stream::iter(0..count)
                .for_each_concurrent(MAX_FAN_OUT, &run)
                .await;
        });
        let _task = AbortOnDropHandle::new(task);
        Self {
            count,
            choices,
            pieces,
            _task,
        }
    }

    /// Returns `None` once all parts have ended.
    pub async fn next(&mut self) -> Option<Piece> {
        self.pieces.recv().await
    }
}

pub(super) fn unusable(what: &'static str) -> Error {
    Error::of_decode(Fault::Unusable(what))
}

async fn run_part(
    parent: &Exchange,
    whole: &Input,
    list: &PromptList,
    index: usize,
    pieces: &mpsc::Sender<Piece>,
) -> Result<(), Box<Result<Answer, Error>>> {
    let body = list.body_of(index);
    let mut charge = Charge::new(&parent.context.shared.uploads.budget);
    charge
        .add(body.iter().map(|piece| piece.len()).sum())
        .map_err(Err)?;
    let request = whole
        .with_body(body.concat().into(), &parent.context.config)
        .await;
    let (request, mut exchange) = (Rc::new(request.map_err(Err)?), parent.part("prompt"));
    let answer = match exchange.answer(&request).await {
        Ok(answer) if answer.status().is_success() => answer,
        failure => return Err(failure.into()),
    };
    let is_stream = headers::is_event_stream(answer.headers());
    if is_stream != request.streams {
        return Err(Err(unusable("another kind of answer than was asked for")).into());
    }
    let response: Response<_> = RelayedBody::respond(exchange, Ok(answer));
    let (head, body) = response.into_parts();
    let (mut body, mut framer) = (resume::if_possible(body, request), Framer::default());
    let _ = pieces.send(Piece::Head(head.into())).await;
    while let Some(data) = body.next().await {
        let data = data.and_then(|data| {
            if is_stream {
                framer.push(data, |_| {})
            } else {
                Ok(data)
            }
        });
        let _ = pieces
            .send(Piece::Data(
                index,
                data.map_err(|fault| Err(Error::of_decode(fault)))?,
            ))
            .await;
    }
    Ok(())
}
