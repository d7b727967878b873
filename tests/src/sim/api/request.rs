//! Reads and validates a request for generated text.

use std::hash::{DefaultHasher, Hash, Hasher};

use hyper::{HeaderMap, StatusCode};
use serde_json::Value;

use crate::sim::{
    Mode, Role, SimConfig,
    cache::Chain,
    engine::Engine,
    kv_events::EventFields,
    model::{self, Digest},
    tokenizer,
};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Api {
    Completions,
    Chat,
    Responses,
    Messages,
    Generate,
    /// SGLang's own.
    NativeGenerate,
}

impl Api {
    /// vLLM's.
    pub const ALL: [Self; 5] = [
        Self::Completions,
        Self::Chat,
        Self::Responses,
        Self::Messages,
        Self::Generate,
    ];

    pub fn of(mode: Mode) -> [Self; 5] {
        Self::ALL.map(|api| match (api, mode) {
            (Self::Generate, Mode::Sglang) => Self::NativeGenerate,
            _ => api,
        })
    }

    pub fn path(self) -> &'static str {
        match self {
            Self::Completions => "/v1/completions",
            Self::Chat => "/v1/chat/completions",
            Self::Responses => "/v1/responses",
            Self::Messages => "/v1/messages",
            Self::Generate => "/inference/v1/generate",
            Self::NativeGenerate => "/generate",
        }
    }

    fn prompt_key(self) -> &'static str {
        match self {
            Self::Completions => "prompt",
            Self::Chat | Self::Messages => "messages",
            Self::Responses => "input",
            Self::Generate => "token_ids",
            Self::NativeGenerate => "text",
        }
    }
}

pub(crate) struct Request {
    pub api: Api,
    /// As the response shows it.
    pub id: String,
    pub rank: Option<u16>,
    /// One for each prompt, repeated for each choice.
    pub sequences: Vec<Digest>,
    /// The first prompt's, without its last token.
    pub all_but_last: Digest,
    pub prompt_tokens: u64,
    pub salt: Option<String>,
    /// Only where there is a prefix cache.
    pub chain: Option<Chain>,
    /// Only where KV events are published.
    pub event_fields: Option<EventFields>,
    /// The first prompt's ids, if the answer is to have ids.
    pub returned_ids: Option<Vec<u32>>,
    pub stop: Vec<String>,
    pub max_tokens: u64,
    /// Its first token cannot end it by a stop.
    pub ends_by_length: bool,
    pub stream: bool,
    pub include_usage: bool,
    pub scores_prompt: bool,
    /// Its output is parsed as a tool's input, which fails if there is only one token.
    pub forces_tool: bool,
    pub params: Option<Value>,
}

pub(crate) struct Rejection {
    pub status: StatusCode,
    pub message: String,
}

pub(crate) fn bad_request(message: impl Into<String>) -> Rejection {
    Rejection {
        status: StatusCode::BAD_REQUEST,
        message: message.into(),
    }
}

/// The tokens of each prompt.
fn prompts(api: Api, body: &Value) -> Vec<Vec<u32>> {
    match &body[api.prompt_key()] {
        Value::Array(list)
            if api == Api::Completions && list.first().is_some_and(|first| !first.is_number()) =>
        {
            list.iter()
                .map(|prompt| tokenizer::tokenize([prompt]))
                .collect()
        }
        _ => vec![tokenizer::render(body)],
    }
}

/// The digest of each prompt, with everything else that shapes its KV.
pub fn digests(api: Api, body: &Value) -> Vec<Digest> {
    prompts(api, body)
        .iter()
        .map(|tokens| digest(tokens, body))
        .collect()
}

fn digest(tokens: &[u32], body: &Value) -> Digest {
    let mut hasher = DefaultHasher::new();
    (&body["documents"], &body["chat_template_kwargs"]).hash(&mut hasher);
    tokens.iter().copied().fold(hasher.finish(), model::extend)
}

/// What is left of the params once the API server has taken the prompt's ids out.
fn params_for_engine(body: &Value) -> Option<Value> {
    let mut params = body.get("kv_transfer_params")?.as_object()?.clone();
    let had_ids = params.remove("prompt_token_ids").is_some();
    (!had_ids || !params.is_empty()).then(|| params.into())
}

fn integer(value: &Value, name: &str) -> Result<Option<u64>, Rejection> {
    match value {
        Value::Null => Ok(None),
        value => value
            .as_u64()
            .map(Some)
            .ok_or_else(|| bad_request(format!("{name} is not an integer"))),
    }
}

impl Request {
    /// Fails as vLLM's schema validation does, before any handler runs.
    pub fn parse(api: Api, headers: &HeaderMap, body: &Value) -> Result<Self, Rejection> {
        let header = |name| headers.get(name).and_then(|value| value.to_str().ok());
        if body[api.prompt_key()].is_null() {
            return Err(bad_request(format!("{} is required", api.prompt_key())));
        }
        let sampling = if matches!(api, Api::Generate | Api::NativeGenerate) {
            &body["sampling_params"]
        } else {
            body
        };
        let limit_key = match api {
            Api::Responses => "max_output_tokens",
            Api::NativeGenerate => "max_new_tokens",
            Api::Chat if !body["max_completion_tokens"].is_null() => "max_completion_tokens",
            _ => "max_tokens",
        };
        let max_tokens = integer(&sampling[limit_key], limit_key)?.unwrap_or(16);
        let min_tokens =
            integer(&sampling["min_tokens"], "min_tokens")?.filter(|_| api != Api::Responses);
        if min_tokens > Some(max_tokens) {
            return Err(bad_request("min_tokens exceeds max_tokens"));
        }
        let stream = body["stream"] == true;
        if !stream && !body["stream_options"].is_null() {
            return Err(bad_request(
                "Stream options can only be defined when `stream=True`.",
            ));
        }
        if api == Api::Messages
            && body["thinking"]["budget_tokens"].as_u64() >= Some(max_tokens)
            && body["kv_transfer_params"]["do_remote_decode"] != true
        {
            return Err(bad_request("budget_tokens must be less than max_tokens"));
        }
        let choices = integer(&sampling["n"], "n")?.unwrap_or(1).min(128) as usize;
        let fallback = || format!("{:016x}", fastrand::u64(..));
        let given = header("x-request-id").map_or_else(fallback, str::to_owned);
        let prompts = prompts(api, body);
        let stop = &sampling["stop"];
        let stop = stop
            .as_array()
            .map_or(std::slice::from_ref(stop), Vec::as_slice);
        Ok(Self {
            api,
            id: match api {
                Api::Completions => format!("cmpl-{given}"),
                Api::NativeGenerate => given,
                Api::Chat | Api::Messages => format!("chatcmpl-{given}"),
                Api::Generate => format!("generate-tokens-{given}"),
                Api::Responses => body["request_id"]
                    .as_str()
                    .map_or_else(|| format!("resp_{}", fallback()), str::to_owned),
            },
            rank: header("x-data-parallel-rank").and_then(|rank| rank.parse().ok()),
            sequences: (prompts.iter())
                .flat_map(|tokens| vec![digest(tokens, body); choices])
                .collect(),
            all_but_last: (prompts.first().and_then(|tokens| tokens.split_last()))
                .map_or(0, |(_, start)| digest(start, body)),
            prompt_tokens: prompts.iter().map(Vec::len).sum::<usize>().max(1) as u64,
            returned_ids: prompts
                .into_iter()
                .next()
                .filter(|_| body["return_token_ids"] == true),
            stop: stop
                .iter()
                .filter_map(Value::as_str)
                .map(str::to_owned)
                .collect(),
            salt: body["cache_salt"].as_str().map(str::to_owned),
            chain: None,
            event_fields: None,
            max_tokens,
            ends_by_length: min_tokens >= Some(1)
                || (sampling["ignore_eos"] == true && sampling["stop"].is_null()),
            stream,
            include_usage: body["stream_options"]["include_usage"] == true,
            scores_prompt: !sampling["prompt_logprobs"].is_null()
                || (body["echo"] == true && !body["logprobs"].is_null())
                || (body["return_logprob"] == true && body["logprob_start_len"].is_u64()),
            forces_tool: api == Api::Messages && body["tool_choice"]["type"] == "tool",
            params: params_for_engine(body),
        })
    }

    /// Reads what depends on the worker's release, its template and its context length.
    pub fn apply(&mut self, config: &SimConfig, body: &Value) {
        if let Some((ids, size)) = self.returned_ids.as_mut().zip(config.vocabulary) {
            ids.iter_mut().for_each(|id| *id %= size);
        }
        let is_old = config.is_before_0_35();
        match self.api {
            Api::Responses if is_old => self.rank = None,
            Api::Generate if is_old => {
                self.rank = self.rank.filter(|_| !config.is_before_0_26());
                let nested = body.pointer("/sampling_params/extra_args/kv_transfer_params");
                self.params = nested.cloned();
            }
            _ => {}
        }
        let has_ids = body["kv_transfer_params"]["prompt_token_ids"].is_array();
        if matches!(self.api, Api::Chat | Api::Messages | Api::Responses) && !has_ids {
            let added = tokenizer::tokenize([&config.template.as_str().into()]);
            self.prompt_tokens += added.len() as u64;
            for kv in &mut self.sequences {
                *kv = added.iter().copied().fold(*kv, model::extend);
            }
        }
        let kept_for_output = if is_old { self.max_tokens } else { 1 };
        let fits = config.max_model_len.saturating_sub(kept_for_output);
        let truncates = body["truncate_prompt_tokens"] == -1 || body["truncation"] == "auto";
        if truncates && self.prompt_tokens > fits {
            self.prompt_tokens = fits;
            self.max_tokens = kept_for_output;
            self.sequences.iter_mut().for_each(|kv| *kv ^= fits);
        }
    }

    /// Fails as vLLM's handlers do.
    pub fn check(&self, engine: &Engine, body: &Value) -> Result<(), Rejection> {
        let config = &engine.config;
        if body["model"]
            .as_str()
            .is_some_and(|model| !config.is_sglang() && !engine.serves(model))
        {
            let message = format!("The model {} does not exist.", body["model"]);
            Err(Rejection {
                status: StatusCode::NOT_FOUND,
                message,
            })
        } else if self.prompt_tokens.saturating_add(self.max_tokens) > config.max_model_len {
            Err(bad_request(format!(
                "the prompt and max_tokens exceed max_model_len={}",
                config.max_model_len
            )))
        } else if self
            .rank
            .is_some_and(|rank| config.rank_for_header(rank).is_none())
        {
            Err(bad_request("the data parallel rank is out of range"))
        } else if body["min_tokens"].as_u64() > Some(self.max_tokens) && !config.is_before(36) {
            Err(bad_request("min_tokens exceeds max_output_tokens"))
        } else if self.sequences.is_empty() {
            Err(bad_request("there is nothing to generate"))
        } else {
            Ok(())
        }
    }

    /// The id that the connector sees.
    pub fn engine_id(&self) -> String {
        let turn = match self.api {
            Api::Completions => "-0",
            Api::Responses => "_0",
            _ => "",
        };
        format!("{}{turn}-1a2b3c4d", self.id)
    }
}

/// Where this is false, the worker renders the prompt although it is given the ids.
pub(crate) fn takes_prompt_ids(config: &SimConfig, body: &Value) -> bool {
    let messages = body["messages"].as_array().into_iter().flatten();
    let mut parts = messages
        .filter_map(|message| message["content"].as_array())
        .flatten();
    let needs_flag = config.role == Role::Regular && !config.is_before(36);
    !config.is_before(29)
        && !config.rust_frontend
        && (config.enable_prompt_token_ids || !needs_flag)
        && parts.all(|part| part["type"] == "text" && part.get("image_url").is_none())
}

/// What a client put into a body that could steer a transfer, and a proxy should have removed.
pub(crate) fn smuggled(body: &Value, takes_params: bool, takes_id: bool) -> Option<&'static str> {
    let nests = [
        &body["vllm_xargs"],
        &body["extra_args"],
        &body["sampling_params"]["extra_args"],
    ];
    // A copy of the top-level params is the proxy's own.
    let is_foreign = |params: &Value| !takes_params || *params != body["kv_transfer_params"];
    if nests
        .iter()
        .any(|nest| nest.get("kv_transfer_params").is_some_and(is_foreign))
    {
        Some("nested kv_transfer_params")
    } else if !takes_params && body.get("kv_transfer_params").is_some() {
        Some("kv_transfer_params on a route with no transfer")
    } else {
        (!takes_id && body.get("request_id").is_some()).then_some("a request_id in the body")
    }
}
