//! What a client has sent, read and scanned once, and ready to be sent any number of times.

use std::{
    borrow::Cow,
    cell::{Cell, OnceCell},
};

use bytes::Bytes;
use hyper::{
    HeaderMap, Method,
    header::{CONTENT_TYPE, HeaderValue},
    http::{request::Parts, uri::PathAndQuery},
};

use super::{Effect, Forward, ShardContext, headers, upload::large_body};
use crate::{
    body::{
        Api, BYTES_PER_TOKEN, Changes, Chunks, JsonBody, Output, Parts as BodyParts, Prompt,
        StreamSettings, Unresumable, model_in_form,
    },
    connector::{TenantMark, WorkerMark},
    engine::{self, Leg},
    error::Error,
    fleet::Slot,
    observe::Awaiting,
    routing::{
        PlacementRequest, SessionHeaders, Tag,
        planner::{Need, Plan, PlanRequest, TextRequest},
    },
    stream::{EventFormat, early::EarlyToken},
};

/// The tag of a leg whose blocks do not match the prompt's hashes, so that its KV events teach nothing.
const NO_PREFIXES: HeaderValue = HeaderValue::from_static("resumed");

pub(crate) struct Input {
    pub how: Forward,
    pub method: Method,
    pub target: PathAndQuery,
    /// Only those that may be forwarded.
    pub headers: HeaderMap,
    /// Whether it asks for a stream of generated text.
    pub streams: bool,
    body: RequestBody,
    /// A hash of the session's name, if a policy or the choice of a group goes by sessions.
    session: Option<u64>,
    /// The stored response that a request for generated text continues.
    previous_response: Option<String>,
    /// Goes into the id of a response, if there is a tenants file.
    pub owner: Option<TenantMark>,
    /// Set once a leg is planned for a slot that publishes KV events.
    tag: OnceCell<HeaderValue>,
    /// Whether its stream is to have the ids of its tokens, so that it can be resumed.
    pub returns_ids: Cell<bool>,
    /// Whether its prompt's ids are taken out of that stream, as the client has not asked for them.
    pub hides_prompt_ids: Cell<bool>,
    /// Present if prefill's token may be sent as its stream's first.
    pub early: OnceCell<Box<EarlyToken>>,
    continuation: OnceCell<Box<Continuation>>,
    /// Its legs are only for this many tokens at the start of its prompt.
    cut_to: Option<u64>,
}

/// Takes the place of the prompt when a stream is resumed.
struct Continuation {
    /// The ids of the prompt and of the output that was kept.
    ids: Bytes,
    kept_tokens: u64,
}

#[derive(Clone)]
enum RequestBody {
    Json(JsonBody),
    /// A multipart form, with the model that it names.
    Form(Bytes, Option<String>),
    /// A passed body that is not a JSON object, or nothing. It is forwarded as it is.
    Opaque(Bytes),
}

impl RequestBody {
    async fn read(how: &Forward, headers: &mut HeaderMap, bytes: Bytes) -> Result<Self, Error> {
        let is_form = |value: &&HeaderValue| value.as_bytes().starts_with(b"multipart/form-data");
        let form_type = headers.get(CONTENT_TYPE).filter(is_form).cloned();
        // A worker's own route may read its body as JSON whatever the Content-Type says.
        let if_object = || large_body::scan(bytes.clone(), JsonBody::scan_if_object);
        let json = match how {
            Forward::Form if form_type.is_some() => None,
            Forward::Passed => if_object().await?,
            Forward::Untouched { keeps_params: true } => None,
            Forward::Untouched { .. } => if_object().await?.filter(JsonBody::names_a_peer),
            _ if bytes.is_empty() && !matches!(how, Forward::Generate(_)) => None,
            _ => {
                // We read the body as JSON whatever the client called it, so workers must do the same.
                headers.insert(CONTENT_TYPE, HeaderValue::from_static("application/json"));
                Some(large_body::scan(bytes.clone(), JsonBody::scan).await?)
            }
        };
        match (json, form_type.filter(|_| how.uses_engine())) {
            (Some(json), _) => Ok(Self::Json(json)),
            (None, None) => Ok(Self::Opaque(bytes)),
            (None, Some(form_type)) => {
                let form = bytes.clone();
                let read = move || model_in_form(form_type.as_bytes(), &form);
                let model = large_body::read(bytes.len(), read).await?;
                let model = model.map_err(|error| Error::BadRequest(error.to_string()))?;
                Ok(Self::Form(bytes, model))
            }
        }
    }

    fn json_mut(&mut self) -> Option<&mut JsonBody> {
        match self {
            Self::Json(body) => Some(body),
            Self::Form(..) | Self::Opaque(_) => None,
        }
    }
}

impl Input {
    pub async fn parse(
        how: Forward,
        head: Parts,
        bytes: Bytes,
        context: &ShardContext,
    ) -> Result<Self, Error> {
        let uses_sessions = context.router().uses_sessions() || context.fleet.snapshot().has_groups;
        let mut headers = head.headers;
        let in_headers = uses_sessions.then(|| SessionHeaders::read(&headers));
        match how {
            Forward::Untouched { .. } => headers::keep_end_to_end(&mut headers),
            _ => headers::keep_forwardable(&mut headers),
        }
        let mut body = RequestBody::read(&how, &mut headers, bytes).await?;
        if context.config.access.allow_ec_transfer_params
            && let Some(json) = body.json_mut()
        {
            json.keep_ec_params();
        }
        let json = body.json_mut().map(|json| &*json);
        let session = in_headers.and_then(|in_headers| in_headers.session(json));
        let streams = matches!(how, Forward::Generate(_)) && json.is_some_and(JsonBody::streams);
        let previous_response = json
            .filter(|_| matches!(how, Forward::Generate(Api::Responses)))
            .and_then(JsonBody::previous_response);
        let target = match (&how, head.uri.path_and_query()) {
            (Forward::All(Effect::FlushedCaches), _) => {
                PathAndQuery::from_static("/reset_prefix_cache")
            }
            (_, target) => target.cloned().unwrap_or(PathAndQuery::from_static("/")),
        };
        Ok(Self {
            how,
            method: head.method,
            streams,
            body,
            session,
            previous_response,
            ..Self::get(target, headers)
        })
    }

    /// `None` unless it asks for a stream.
    pub fn stream_settings(&self) -> Option<Result<StreamSettings, Unresumable>> {
        let (api, body) = self.generation().filter(|_| self.streams)?;
        Some(body.stream_settings(api))
    }

    /// An estimate to charge by. Only a body that can have media gets their discount.
    pub fn most_prompt_tokens(&self) -> u64 {
        match self.generation() {
            Some((api, body)) => body.prompt(api).tokens_to_charge(body.may_have_media(api)),
            None => self.for_planner().prompt_tokens(),
        }
    }

    /// A GET of the proxy's own. Workers check the client's key, so it needs the client's headers.
    pub fn get(target: PathAndQuery, headers: HeaderMap) -> Self {
        Self {
            how: Forward::AnyWorker,
            method: Method::GET,
            target,
            headers,
            streams: false,
            body: RequestBody::Opaque(Bytes::new()),
            session: None,
            previous_response: None,
            owner: None,
            tag: OnceCell::new(),
            returns_ids: Cell::new(false),
            hides_prompt_ids: Cell::new(false),
            early: OnceCell::new(),
            continuation: OnceCell::new(),
            cut_to: None,
        }
    }

    /// This request with another body.
    fn variant(&self, body: RequestBody) -> Self {
        Self {
            how: self.how.clone(),
            method: self.method.clone(),
            streams: self.streams,
            session: self.session,
            body,
            ..Self::get(self.target.clone(), self.headers.clone())
        }
    }

    /// The request for one prompt of this request's list.
    pub async fn with_body(&self, bytes: Bytes) -> Result<Self, Error> {
        let mut body = large_body::scan(bytes, JsonBody::scan).await?;
        if let RequestBody::Json(whole) = &self.body {
            body.inherit_from(whole);
        }
        Ok(self.variant(RequestBody::Json(body)))
    }

    /// The request that goes on after `ids`, of which the last `kept_tokens` are this one's output.
    pub fn continued(&self, ids: &[u32], kept_tokens: usize) -> Self {
        let next = Self {
            tag: NO_PREFIXES.into(),
            ..self.variant(self.body.clone())
        };
        next.continue_after(
            serde_json::to_string(ids).expect("numbers are JSON"),
            kept_tokens as u64,
        );
        next
    }

    /// From now on, its legs have these ids in the place of its prompt.
    pub fn continue_after(&self, ids: String, kept_tokens: u64) {
        self.returns_ids.set(true);
        self.continuation.get_or_init(|| {
            Box::new(Continuation {
                ids: ids.into(),
                kept_tokens,
            })
        });
    }

    /// The request for one token after the first `tokens` of this one's prompt.
    pub fn cut_to(&self, tokens: u64) -> Self {
        Self {
            streams: false,
            tag: NO_PREFIXES.into(),
            cut_to: Some(tokens),
            ..self.variant(self.body.clone())
        }
    }

    /// Lets go of hyper's read buffer, of which its headers and its target are slices.
    pub fn copy_head(&mut self) {
        for value in self.headers.values_mut() {
            if let Some(copy) = headers::copy(value) {
                *value = copy;
            }
        }
        if let Ok(copy) = self.target.as_str().try_into() {
            self.target = copy;
        }
    }

    pub fn is_continuation(&self) -> bool {
        self.continuation.get().is_some()
    }

    pub fn json_mut(&mut self) -> Option<&mut JsonBody> {
        self.body.json_mut()
    }

    pub fn has_transfer_params(&self) -> bool {
        self.generation()
            .is_some_and(|(_, body)| body.has_transfer_params())
    }

    /// With `splits_choices`, each of a prompt's choices is a part too.
    pub async fn parts(&self, splits_choices: bool) -> Result<Option<BodyParts>, Error> {
        let generation = self.generation().map(|(api, body)| (api, body.clone()));
        let split = move || generation.and_then(|(api, body)| body.parts(api, splits_choices));
        large_body::read(self.bytes().len(), split).await
    }

    /// `None` unless it asks for generated text.
    pub fn generation(&self) -> Option<(Api, &JsonBody)> {
        match (&self.how, &self.body) {
            (&Forward::Generate(api), RequestBody::Json(body)) => Some((api, body)),
            _ => None,
        }
    }

    /// What a client that asks for generated text waits for.
    pub fn awaiting(&self) -> Awaiting {
        if self.streams {
            Awaiting::FirstToken
        } else {
            Awaiting::Answer
        }
    }

    pub fn api(&self) -> Option<Api> {
        self.generation().map(|(api, _)| api)
    }

    /// The id of the stored response that it gets, cancels or continues.
    pub fn stored_response(&self) -> Option<&str> {
        match &self.how {
            Forward::Stored(id) => Some(id),
            _ => self.previous_response.as_deref(),
        }
    }

    pub fn bytes(&self) -> &Bytes {
        match &self.body {
            RequestBody::Json(body) => body.bytes(),
            RequestBody::Form(bytes, _) | RequestBody::Opaque(bytes) => bytes,
        }
    }

    pub fn model(&self) -> Option<Cow<'_, str>> {
        match &self.body {
            RequestBody::Json(body) => body.model(),
            RequestBody::Form(_, model) => model.as_deref().map(Into::into),
            RequestBody::Opaque(_) => None,
        }
    }

    pub fn for_planner(&self) -> PlanRequest<'_> {
        let mut prompt = Prompt::default();
        let tokens = self.bytes().len() as u64 / BYTES_PER_TOKEN;
        let need = match (&self.how, &self.body) {
            (&Forward::Generate(api), RequestBody::Json(body)) => {
                prompt = body.prompt(api);
                if let Some(rest) = self.continuation.get() {
                    prompt.tokens += rest.kept_tokens;
                }
                let mut text = TextRequest::of(api, body);
                text.previous_response = self.stored_response();
                text.gains_from_ids &= !self.is_continuation();
                Need::Generation(text)
            }
            (Forward::Passed, RequestBody::Json(body)) => {
                // The route's API is unknown, so its prompt is looked for in the usual members.
                let prompts =
                    [Api::Chat, Api::Completions, Api::Generate].map(|api| body.prompt(api));
                let longest = prompts.into_iter().max_by_key(|prompt| prompt.tokens);
                prompt = longest.unwrap_or_default();
                Need::OneEngine { tokens }
            }
            (how, _) if how.uses_engine() => Need::OneEngine { tokens },
            (Forward::Stored(id), _) => Need::StoredResponse(id),
            _ => Need::AnyWorker,
        };
        PlanRequest::new(
            need,
            PlacementRequest::new(self.model(), self.session, prompt),
        )
    }

    pub fn tag_if_needed(&self, plan: &Plan, placement: &PlacementRequest<'_>) {
        if self.api().is_some() && plan.has_slot_with_events() {
            self.tag.get_or_init(|| {
                HeaderValue::try_from(Tag::of(placement).to_string()).expect("a tag is ASCII")
            });
        }
    }

    /// The tag that a leg to this slot carries.
    pub fn tag_for(&self, slot: &Slot) -> Option<&HeaderValue> {
        self.tag.get().filter(|_| slot.load.cache.has_events())
    }

    /// How to read the answer if it is a stream. With `None`, any stream is passed on unread.
    pub fn event_format(&self) -> Option<EventFormat> {
        let (api, hides_reasoning) = match self.generation() {
            Some((api, body)) => (api, body.hides_reasoning()),
            None if matches!(self.how, Forward::Stored(_)) => (Api::Responses, false),
            _ => return None,
        };
        Some(EventFormat {
            api,
            hides_reasoning,
        })
    }

    /// The body of one leg. `mark` names the worker that will store a response.
    pub fn leg_body(
        &self,
        to: &Slot,
        output: Output,
        request_id: &str,
        mark: WorkerMark,
        changes: Changes<'_>,
    ) -> Chunks {
        let engine = engine::of(to.worker());
        match (&self.body, self.api()) {
            (RequestBody::Json(body), Some(api)) => {
                let response_id = (api == Api::Responses)
                    .then(|| format!("\"{}\"", mark.response_id(request_id, self.owner)));
                let mut changes = Changes {
                    request_id: response_id.as_deref(),
                    cut_to: self.cut_to,
                    ..changes
                };
                let output = match (output, self.cut_to) {
                    (Output::AsAsked, Some(_)) => Output::OneToken,
                    _ => output,
                };
                changes.returns_ids |= output == Output::AsAsked && self.returns_ids.get();
                if let Some(continuation) = self.continuation.get() {
                    changes.prompt_ids = Some(&continuation.ids);
                    changes.kept_tokens = continuation.kept_tokens;
                } else if let Some(early) = self.early.get() {
                    early.change_leg(output, &mut changes);
                }
                engine.leg_body(
                    body,
                    &Leg {
                        to,
                        id: request_id,
                        api,
                        output,
                        changes,
                    },
                )
            }
            (RequestBody::Json(body), None) => {
                engine.other_body(body, changes.cache_epoch.filter(|_| self.how.uses_engine()))
            }
            (RequestBody::Form(bytes, _) | RequestBody::Opaque(bytes), _) => bytes.clone().into(),
        }
    }
}
