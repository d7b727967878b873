//! Begins a response with prefill's token, and makes decode's events read as the rest of that stream.

use std::{future::ready, rc::Rc};

use futures_util::{FutureExt, StreamExt, stream};
use hyper::Response;
use tokio::sync::oneshot;

use super::EarlyToken;
use crate::{
    body::{Api, NotEarly, Unresumable},
    error::{Error, Fault},
    generation::Relay,
    observe::series,
    request::{Feature, Input, Request, forward},
    stream::{
        Content, Events, Served, Stage,
        chunk::Chunk,
        content,
        event::{self, Kind},
        events::EventStream,
        resume::{Transcript, note_ignored_ids},
    },
};

/// Takes the place of [`forward::serve`].
pub(crate) async fn serve(request: Rc<Request>, input: Rc<Input>) -> Served {
    let Some((api, body)) = input.generation().filter(|_| input.streams) else {
        return forward::serve(request, input).await;
    };
    let (sender, mut first) = oneshot::channel();
    let early = (body.first_token_settings(api)).map(|settings| {
        input
            .early
            .get_or_init(|| EarlyToken::new(settings, sender).into())
    });
    let mut served = Box::pin(forward::serve(request.clone(), input.clone()));

    let (first, served) = tokio::select! {
        biased;
        Ok(first) = &mut first => (first, served.left_future()),
        served = &mut served => match first.try_recv() {
            // Decode has answered, or failed, in the same poll.
            Ok(first) => (first, ready(served).right_future()),
            Err(_) => {
                count(early.and_then(|early| early.result.get()).err());
                return served;
            }
        },
    };
    count(None);
    let rest = content::in_task(&request, api, served);
    Ok(content::own_response(
        stream::iter([first]).chain(rest).boxed_local(),
    ))
}

fn count(obstacle: Option<NotEarly>) {
    let result = obstacle.map_or("ok", NotEarly::label);
    metrics::counter!(series::EARLY_TOKENS, "result" => result).increment(1);
}

/// The stage for decode's events. It comes before the one that resumes.
pub(crate) struct AfterEarlyToken;

impl Feature for AfterEarlyToken {
    fn stage(&self, _: &Rc<Request>, input: &Rc<Input>) -> Option<Box<dyn Stage>> {
        input
            .early
            .get()
            .map(|_| Box::new(Rest(input.clone())) as _)
    }
}

struct Rest(Rc<Input>);

impl Stage for Rest {
    fn apply(self: Box<Self>, answer: Response<Content>) -> Response<Content> {
        let early = self.0.early.get();
        let Some((early, Ok(tokens))) = early.map(|early| (early, early.result.get())) else {
            return answer;
        };
        answer.map(|content| match content {
            Content::Relay(relay) if has_ignored_ids(&relay, tokens) => {
                Content::Events(fail(&relay))
            }
            Content::Relay(relay)
                if relay
                    .generation
                    .request
                    .context
                    .config
                    .retries
                    .resume_streams =>
            {
                Content::Relay(relay)
            }
            Content::Relay(relay) => {
                Content::Events(follow(early.take_transcript().unwrap_or_default(), relay))
            }
            refusal => refusal,
        })
    }
}

/// Such a leg would repeat the first token.
fn has_ignored_ids(relay: &Relay, tokens: u64) -> bool {
    let mut events = relay.first_events().iter();
    let first = events.find(|(kind, _)| *kind == Kind::Output);
    let chunk = first.and_then(|(_, event)| event::parse_data::<Chunk<'_>>(event));
    chunk.is_some_and(|chunk| chunk.prompt_tokens() != Some(tokens as usize))
}

fn fail(relay: &Relay) -> EventStream {
    let generation = &relay.generation;
    generation
        .record
        .decode
        .iter()
        .for_each(|decode| note_ignored_ids(decode.slot.worker()));
    let error = Error::of_decode(Fault::Unusable("an answer that ignores the prompt's ids"));
    content::as_events(Err(error), Api::Chat, generation.request.id)
}

fn follow(mut transcript: Transcript, relay: Relay) -> EventStream {
    // Nothing will be resumed, so nothing more need be noted.
    transcript.give_up(Unresumable::Limit);
    let pass = move |events: Events| {
        let mut out = Vec::with_capacity(events.bytes.len());
        for (kind, event) in events.iter() {
            match kind {
                Kind::Output => transcript.pass(event, &mut out),
                _ => out.extend_from_slice(event),
            }
        }
        Events::new(out).ending(events.outcome)
    };
    relay.map(pass).boxed_local()
}
