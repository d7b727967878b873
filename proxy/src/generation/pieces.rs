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
    error::{Deadline, Fault, Outcome},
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
                let next = timeout_at(deadline, answer.reply.next()).await;
                next.unwrap_or(Some(Err(Fault::Late(Deadline::Request).into())))
                    .unwrap_or(Ok(Bytes::new()))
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
