//! Merges the answers to a list of prompts that is not streamed.

use bytes::Bytes;
use hyper::{
    Response,
    header::{CONTENT_LENGTH, HeaderValue},
};
use serde::Deserialize;
use serde_json::{Value, value::RawValue};
use tokio::task::spawn_blocking;

use super::{
    parts::{Parts, Piece, unusable},
    totals,
};
use crate::{
    error::Error, generation::Answer, request::ShardContext, scheduler::Charge,
    stream::edits::Edits,
};

#[derive(Deserialize)]
struct Completion<'a> {
    #[serde(borrow)]
    choices: &'a RawValue,
    usage: Option<&'a RawValue>,
}

pub(super) async fn merge(mut parts: Parts, context: &ShardContext) -> Result<Answer, Error> {
    let (mut head, mut answers) = (None, vec![Vec::new(); parts.count]);
    let mut charge = Charge::new(&context.shared.uploads.budget);
    while let Some(piece) = parts.next().await {
        match piece {
            Piece::Head(first) => drop(head.get_or_insert(first)),
            Piece::Data(index, data) => {
                charge.add(data.len())?;
                answers[index].extend_from_slice(&data);
            }
            Piece::Failed(failure) => return *failure,
        }
    }
    // With logprobs, the answers can be far too long to read on a shard.
    let choices = parts.choices;
    let joined = spawn_blocking(move || join(&answers, choices))
        .await
        .ok()
        .flatten();
    let (mut head, body) =
        (head.zip(joined)).ok_or_else(|| unusable("an answer that is not a completion"))?;
    head.headers
        .insert(CONTENT_LENGTH, HeaderValue::from(body.len()));
    Ok(Response::from_parts(*head, Bytes::from(body).into()))
}

/// The first answer, with the choices and the usage of all.
fn join(answers: &[Vec<u8>], choices_of_each: usize) -> Option<Vec<u8>> {
    let (mut choices, mut usage) = (Vec::new(), Value::Null);
    for (index, answer) in answers.iter().enumerate() {
        let completion: Completion<'_> = serde_json::from_slice(answer).ok()?;
        totals::add_usage(&mut usage, completion.usage);
        for json in serde_json::from_str::<Vec<&RawValue>>(completion.choices.get()).ok()? {
            let mut edits = Edits::of(json.get().as_bytes());
            let choice = serde_json::from_str(json.get()).ok()?;
            totals::renumber(&choice, index * choices_of_each, &mut edits);
            choices.push(if choices.is_empty() { b'[' } else { b',' });
            edits.write(&mut choices);
        }
    }
    let first = answers.first().filter(|_| !choices.is_empty())?;
    let completion: Completion<'_> = serde_json::from_slice(first).ok()?;
    let (mut edits, mut joined) = (Edits::of(first), Vec::new());
    edits.replace(
        Some(completion.choices),
        String::from_utf8(choices).ok()? + "]",
    );
    edits.replace(completion.usage, usage.to_string());
    edits.write(&mut joined);
    Some(joined)
}
