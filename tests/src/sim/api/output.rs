//! Answers and events, in each API's shape.

use std::cell::RefCell;

use serde_json::{Value, json};

use crate::sim::{
    SimConfig,
    cache::TOKENS_PER_BLOCK,
    model::{self, Digest, text},
    request::{Api, Request},
    sequence::{Sequence, Step},
};

pub(crate) fn error_json(status: u16, message: &str) -> Value {
    let kind = match status {
        503 => "ServiceUnavailableError",
        500.. => "InternalServerError",
        _ => "BadRequestError",
    };
    json!({"error": {"message": message, "type": kind, "param": null, "code": status}})
}

/// What an answer's `usage` says about the prefix cache.
#[derive(Clone, Copy, Default)]
pub(crate) struct CacheCounts {
    pub cached: u64,
    pub written: u64,
}

impl CacheCounts {
    /// For a prompt that this worker computed, apart from `cached` tokens.
    pub fn computed(request: &Request, cached: u64) -> Self {
        let whole_blocks = request.prompt_tokens / TOKENS_PER_BLOCK * TOKENS_PER_BLOCK;
        let written = whole_blocks.saturating_sub(cached);
        Self { cached, written }
    }
}

pub(crate) struct Output<'a> {
    request: &'a Request,
    model: &'a str,
    counts: CacheCounts,
    has_details: bool,
    multibyte: bool,
    /// The start of every chunk, made once as it is most of each event.
    chunk_head: String,
    /// The text so far and its tokens, which each event of `/generate` repeats.
    so_far: RefCell<(String, u64)>,
}

fn named(name: &str, mut data: Value) -> String {
    data["type"] = name.into();
    format!("event: {name}\ndata: {data}\n\n")
}

impl<'a> Output<'a> {
    pub fn new(request: &'a Request, config: &'a SimConfig, counts: CacheCounts) -> Self {
        let model = config.model.as_str();
        let object = if request.api == Api::Chat {
            "chat.completion.chunk"
        } else {
            "text_completion"
        };
        let (id, name) = (Value::from(&*request.id), Value::from(model));
        let chunk_head = format!(
            r#"data: {{"id":{id},"object":"{object}","created":1,"model":{name},"choices":"#
        );
        Self {
            request,
            model,
            counts,
            has_details: !config.no_prompt_tokens_details,
            multibyte: config.multibyte,
            chunk_head,
            so_far: RefCell::default(),
        }
    }

    fn usage(&self, output: u64) -> Value {
        let (input, cached) = (self.request.prompt_tokens, self.counts.cached);
        // A worker without a prefix cache gives no count of writes.
        let written = self.request.chain.as_ref().map(|_| self.counts.written);
        let with_writes = |mut counts: Value, name: &str| {
            written
                .into_iter()
                .for_each(|written| counts[name] = written.into());
            counts
        };
        match self.request.api {
            Api::Messages => with_writes(
                json!({
                    "input_tokens": input.saturating_sub(cached + written.unwrap_or(0)),
                    "output_tokens": output, "cache_read_input_tokens": cached,
                }),
                "cache_creation_input_tokens",
            ),
            Api::Responses => json!({
                "input_tokens": input, "output_tokens": output, "total_tokens": input + output,
                "input_tokens_details": with_writes(
                    json!({"cached_tokens": cached, "cached_tokens_per_turn": [cached]}),
                    "cache_write_tokens",
                ),
            }),
            _ => json!({
                "prompt_tokens": input, "completion_tokens": output, "total_tokens": input + output,
                "prompt_tokens_details": self.has_details
                    .then(|| with_writes(json!({"cached_tokens": cached}), "created_cache_tokens")),
            }),
        }
    }

    /// As text, since SGLang puts a reason's type first and a `Value` would sort it.
    fn native(&self, text: &str, tokens: u64, finish_reason: &str) -> String {
        let (id, prompt, cached) = (
            &self.request.id,
            self.request.prompt_tokens,
            self.counts.cached,
        );
        format!(
            r#"{{"text":{},"meta_info":{{"id":"{id}","finish_reason":{finish_reason},"prompt_tokens":{prompt},"completion_tokens":{tokens},"cached_tokens":{cached}}}}}"#,
            Value::from(text)
        )
    }

    pub fn whole(&self, kvs: &[Digest], params: Value) -> Value {
        if let (Api::NativeGenerate, tokens) = (self.request.api, self.request.max_tokens) {
            return self
                .native(&text(kvs[0], tokens), tokens, r#"{"type":"length"}"#)
                .parse()
                .expect("it is JSON");
        }
        let Request {
            api,
            id,
            max_tokens,
            ..
        } = self.request;
        let choice = |(index, &kv): (usize, &Digest)| {
            let (key, value) = match api {
                Api::Chat => (
                    "message",
                    json!({"role": "assistant", "content": text(kv, *max_tokens)}),
                ),
                Api::Generate => (
                    "token_ids",
                    model::generate(kv, false)
                        .take(*max_tokens as usize)
                        .collect(),
                ),
                _ => ("text", text(kv, *max_tokens).into()),
            };
            json!({"index": index, key: value, "logprobs": null, "finish_reason": "length"})
        };
        let mut answer = match api {
            Api::Messages => json!({
                "type": "message", "role": "assistant", "stop_reason": "max_tokens",
                "content": [{"type": "text", "text": text(kvs[0], *max_tokens)}],
            }),
            Api::Responses => json!({"object": "response", "status": "completed", "output": [{
                "type": "message", "role": "assistant",
                "content": [{"type": "output_text", "text": text(kvs[0], *max_tokens), "annotations": []}],
            }]}),
            _ => json!({
                "object": if *api == Api::Chat { "chat.completion" } else { "text_completion" },
                "created": 1, "choices": kvs.iter().enumerate().map(choice).collect::<Value>(),
            }),
        };
        (answer["id"], answer["model"]) = (id.as_str().into(), self.model.into());
        (answer["usage"], answer["kv_transfer_params"]) =
            (self.usage(max_tokens * kvs.len() as u64), params);
        if let (Api::Chat | Api::Completions, Some(_), 1) =
            (api, &self.request.returned_ids, max_tokens)
        {
            self.describe_only_token(kvs[0], &mut answer["choices"][0]);
        }
        match (api, &self.request.returned_ids) {
            (Api::Chat, Some(ids)) => answer["prompt_token_ids"] = json!(ids),
            (Api::Completions, Some(ids)) => answer["choices"][0]["prompt_token_ids"] = json!(ids),
            _ => {}
        }
        answer
    }

    /// It may be part of a character, or a stop string.
    fn describe_only_token(&self, kv: Digest, choice: &mut Value) {
        let step = Sequence::new(self.request, kv, self.multibyte).step();
        (choice["token_ids"], choice["finish_reason"]) =
            (json!([step.id]), json!(step.finish_reason));
        match self.request.api {
            Api::Chat => choice["message"]["content"] = step.text.into(),
            _ => choice["text"] = step.text.into(),
        }
    }

    /// The events that come before the KV has arrived.
    pub fn accepted(&self) -> String {
        if self.request.api != Api::Responses {
            return String::new();
        }
        let response = json!({"response": {"id": self.request.id, "output": []}});
        let names = ["response.created", "response.in_progress"];
        names.map(|name| named(name, response.clone())).concat()
    }

    /// The events that follow the engine's first output, even if that is a failed load.
    pub fn started(&self) -> String {
        let (head, id) = (&self.chunk_head, &self.request.id);
        match self.request.api {
            Api::Completions | Api::Generate | Api::NativeGenerate | Api::Responses => {
                String::new()
            }
            Api::Chat => format!(
                "{head}[{{\"index\":0,\"delta\":{{\"role\":\"assistant\",\"content\":\"\"}},\"finish_reason\":null}}]{}}}\n\n",
                self.prompt_ids()
            ),
            Api::Messages => named(
                "message_start",
                json!({"message": {"id": id, "role": "assistant", "content": []}}),
            ),
        }
    }

    /// A member to go after others, or nothing.
    fn prompt_ids(&self) -> String {
        let member = |ids| format!(r#","prompt_token_ids":{}"#, json!(ids));
        self.request
            .returned_ids
            .as_ref()
            .map(member)
            .unwrap_or_default()
    }

    /// The same for the ids in a choice.
    fn ids(&self, id: u32, is_first: bool) -> String {
        match (&self.request.returned_ids, self.request.api) {
            (Some(_), Api::Completions) if is_first => {
                format!(r#"{},"token_ids":[{id}]"#, self.prompt_ids())
            }
            (Some(_), Api::Completions | Api::Chat) => format!(r#","token_ids":[{id}]"#),
            _ => String::new(),
        }
    }

    pub fn token(&self, index: usize, step: &Step, is_first: bool) -> String {
        let (id, text) = (step.id, Value::from(&*step.text));
        let (finish, ids) = (json!(step.finish_reason), self.ids(id, is_first));
        let member = match self.request.api {
            Api::Completions => format!(r#""text":{text}"#),
            Api::Chat => format!(r#""delta":{{"content":{text}}}"#),
            Api::Generate => format!(r#""token_ids":[{id}]"#),
            Api::NativeGenerate => {
                let (text, tokens) = &mut *self.so_far.borrow_mut();
                (*text, *tokens) = (format!("{text}{}", step.text), *tokens + 1);
                let reason = json!(step.finish_reason.map(|kind| json!({"type": kind})));
                return format!(
                    "data: {}\n\n",
                    self.native(text, *tokens, &reason.to_string())
                );
            }
            Api::Messages => {
                return named(
                    "content_block_delta",
                    json!({"index": 0, "delta": {"type": "text_delta", "text": text}}),
                );
            }
            Api::Responses => return named("response.output_text.delta", json!({"delta": text})),
        };
        let head = &self.chunk_head;
        format!(
            "{head}[{{\"index\":{index},{member},\"logprobs\":null,\"finish_reason\":{finish}{ids}}}]}}\n\n"
        )
    }

    pub fn text_event(&self, text: &str, is_first: bool) -> String {
        format!(
            "{}[{{\"index\":0,\"text\":\"{text}\",\"logprobs\":null,\"finish_reason\":null{}}}]}}\n\n",
            self.chunk_head,
            self.ids(1000, is_first)
        )
    }

    pub fn closing(&self, kvs: &[Digest], tokens: u64) -> String {
        match self.request.api {
            Api::Messages => {
                named(
                    "message_delta",
                    json!({"delta": {"stop_reason": "max_tokens"}, "usage": self.usage(tokens)}),
                ) + &named("message_stop", json!({}))
            }
            Api::Responses => named(
                "response.completed",
                json!({"response": self.whole(kvs, Value::Null)}),
            ),
            _ if self.request.include_usage => {
                format!(
                    "{}[],\"usage\":{}}}\n\ndata: [DONE]\n\n",
                    self.chunk_head,
                    self.usage(tokens)
                )
            }
            _ => "data: [DONE]\n\n".to_owned(),
        }
    }

    /// How the stream reports a failure. Responses has no way: its body is cut off.
    pub fn failure(&self, status: u16) -> Option<String> {
        let (kind, message) = match status {
            503 => ("overloaded_error", "Generation is paused"),
            _ => ("api_error", "Internal server error"),
        };
        match self.request.api {
            Api::Responses => None,
            Api::NativeGenerate => {
                let reason =
                    format!(r#"{{"type":"abort","message":"{message}","status_code":{status}}}"#);
                Some(format!(
                    "data: {}\n\ndata: [DONE]\n\n",
                    self.native("", 0, &reason)
                ))
            }
            Api::Messages => Some(named(
                "error",
                json!({"error": {"type": kind, "message": message}}),
            )),
            _ => Some(format!(
                "data: {}\n\ndata: [DONE]\n\n",
                error_json(status, message)
            )),
        }
    }
}
