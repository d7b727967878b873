//! Passes on an answer that is neither whole nor a stream of known events.

use std::mem::take;

use bytes::Bytes;
use futures_util::{
    StreamExt,
    stream::{self, LocalBoxStream},
};
use hyper::StatusCode;
use tokio::time::{Instant, timeout_at};

use super::{Generation, answer::Unfinished};
use crate::{
    error::{Deadline, Fault, LegError, Outcome},
    observe::LONG_SILENCE,
    request::ShardContext,
    stream::Piece,
};

pub(super) fn relay(
    answer: Box<Unfinished>,
    generation: Box<Generation>,
    status: StatusCode,
) -> LocalBoxStream<'static, Piece> {
    let deadline = Instant::now() + generation.request.context.config.deadlines.request;
    // In this order, the leg is closed before its generation ends.
    let pieces = stream::unfold(
        (answer, generation),
        move |(mut answer, mut generation)| async move {
            if generation.outcome.is_some() {
                return None;
            }
            let data = if answer.start.is_empty() {
                next_piece(&mut answer, &generation.request.context, deadline).await
            } else {
                Ok(take(&mut answer.start))
            };
            generation.outcome = match &data {
                Ok(_) => answer.reply.has_ended().then(|| Outcome::of(status)),
                Err(error) => Some(generation.note_broken_answer(error.clone()).outcome()),
            };
            let piece = Piece {
                data: data.map_err(|error| error.fault),
                outcome: generation.outcome,
            };
            Some((piece, (answer, generation)))
        },
    );
    pieces.fuse().boxed_local()
}

/// It is empty at the answer's end. A long silence is shown in the status.
async fn next_piece(
    answer: &mut Unfinished,
    context: &ShardContext,
    deadline: Instant,
) -> Result<Bytes, LegError> {
    let since = Instant::now();
    let mut next = timeout_at(deadline.min(since + LONG_SILENCE), answer.reply.next()).await;
    if next.is_err() {
        let worker = answer.load.worker.id.number();
        let _silence = context.metrics.waiting.enter_silence(worker, since);
        next = timeout_at(deadline, answer.reply.next()).await;
    }
    next.unwrap_or(Some(Err(Fault::Late(Deadline::Request).into())))
        .unwrap_or(Ok(Bytes::new()))
}
