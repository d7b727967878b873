//! Merges the answers to a list of prompts that is not streamed. The result is slices of them.

use bytes::Bytes;
use futures_util::{StreamExt, TryStreamExt, stream};
use hyper::{Response, header::CONTENT_LENGTH};
use serde::Deserialize;
use serde_json::{Value, value::RawValue};
use tokio::task::spawn_blocking;

use super::{
    list::{Failure, List, WRONG_KIND, unusable},
    totals,
};
use crate::{
    body::{Api, Parts},
    error::{Error, Outcome},
    generation::{MAX_FAN_OUT, UNCOUNTED_ANSWER},
    scheduler::Charge,
    stream::{Content, Piece, edits::Edits, event},
};

#[derive(Deserialize)]
struct Completion<'a> {
    #[serde(borrow)]
    choices: Vec<&'a RawValue>,
    usage: Option<&'a RawValue>,
}

pub(super) async fn merge_answers(list: List) -> Result<Response<Content>, Failure> {
    let read = async |index| {
        let (head, content) = list.answer(index).await?.into_parts();
        Ok::<_, Failure>((index, head, hold(content, list.request.charge()).await?))
    };
    let answers = stream::iter(0..list.parts.count())
        .map(read)
        .buffer_unordered(MAX_FAN_OUT);
    let mut answers: Vec<_> = answers.try_collect().await?;
    answers.sort_unstable_by_key(|(index, ..)| *index);
    let bodies: Vec<_> = answers.iter().map(|(.., body)| body.clone()).collect();
    // With logprobs, the answers can be far too long to read on a shard.
    let (api, parts) = (list.api, list.parts);
    let joined = spawn_blocking(move || match api {
        Api::NativeGenerate => Some(join_as_list(&bodies)),
        _ => join(&bodies, &parts),
    })
    .await;
    let ((_, mut head, _), (pieces, outcome)) = (answers.into_iter().next())
        .zip(joined.ok().flatten())
        .ok_or_else(|| unusable("an answer that is not a completion"))?;

    let length: usize = pieces.iter().map(Bytes::len).sum();
    head.headers.insert(CONTENT_LENGTH, length.into());
    let last = pieces.len() - 1;
    let pieces = (0..).zip(pieces).map(move |(place, data)| Piece {
        data: Ok(data),
        outcome: (place == last).then_some(outcome),
    });
    let content = Content::Pieces(stream::iter(pieces).boxed_local());
    Ok(Response::from_parts(head, content))
}

/// A list has many answers, so even the short ones count against the memory budget.
async fn hold(content: Content, mut charge: Charge) -> Result<Bytes, Failure> {
    let body = match content {
        Content::Whole(body) if body.len() > UNCOUNTED_ANSWER => return Ok(body),
        Content::Whole(body) => charge.add(body.len()).map(|()| body).map_err(Err)?,
        Content::Pieces(mut pieces) => {
            let mut body = Vec::new();
            while let Some(piece) = pieces.next().await {
                let data = piece.data.map_err(|fault| Err(Error::of_decode(fault)))?;
                charge.add(data.len()).map_err(Err)?;
                body.extend_from_slice(&data);
            }
            body.into()
        }
        Content::Relay(_) | Content::Events(_) => return Err(unusable(WRONG_KIND)),
    };
    Ok(charge.attach(body))
}

fn join_as_list(answers: &[Bytes]) -> (Vec<Bytes>, Outcome) {
    let separators = ["["].into_iter().chain(std::iter::repeat(","));
    let pieces = separators
        .zip(answers)
        .flat_map(|(before, answer)| [before.into(), answer.clone()]);
    let has_abort = answers.iter().any(|answer| event::has_native_abort(answer));
    (
        pieces.chain(["]".into()]).collect(),
        if has_abort {
            Outcome::EngineAborted
        } else {
            Outcome::Ok
        },
    )
}

/// The first answer, with the choices and the usage of all.
fn join(answers: &[Bytes], parts: &Parts) -> Option<(Vec<Bytes>, Outcome)> {
    let first = answers.first()?;
    let frame: Completion<'_> = serde_json::from_slice(first).ok()?;
    let place = |choice: &RawValue| choice.get().as_ptr().addr() - first.as_ptr().addr();
    let (start, last) = (place(frame.choices.first()?), frame.choices.last()?);
    let (mut choices, mut usage) = (Vec::new(), Value::Null);
    for (index, answer) in answers.iter().enumerate() {
        let completion: Completion<'_> = serde_json::from_slice(answer).ok()?;
        totals::add_usage(&mut usage, completion.usage, parts.repeats_prompt(index));
        for json in completion.choices {
            let mut edits = Edits::of(json.get().as_bytes());
            let choice = serde_json::from_str(json.get()).ok()?;
            totals::renumber(&choice, index * parts.choices, &mut edits);
            choices.extend((!choices.is_empty()).then_some(Bytes::from_static(b",")));
            edits.slice(answer, &mut choices);
        }
    }
    let around = |part| {
        let (mut edits, mut pieces) = (Edits::of(part), Vec::new());
        edits.replace(frame.usage, usage.to_string());
        edits.slice(first, &mut pieces);
        pieces
    };
    let end = place(last) + last.get().len();
    let mut pieces = [around(&first[..start]), choices, around(&first[end..])].concat();
    pieces.retain(|piece| !piece.is_empty());
    if answers.iter().any(|answer| event::has_abort(answer)) {
        return Some((pieces, Outcome::EngineAborted));
    }
    Some((pieces, Outcome::Ok))
}
