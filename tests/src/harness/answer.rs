//! Requests for generated text in each API, and reading their answers back.

use serde_json::{Value, json};

use super::Reply;
use crate::sim::{Api, model, request};

pub fn request_body(api: Api, prompt: &str, tokens: u64, stream: bool) -> Value {
    let messages = json!([{"role": "user", "content": prompt}]);
    let mut body = match api {
        Api::Completions => json!({"prompt": prompt, "max_tokens": tokens}),
        Api::Chat => json!({"messages": messages, "max_completion_tokens": tokens}),
        Api::Messages => json!({"messages": messages, "max_tokens": tokens}),
        Api::Responses => json!({"input": prompt, "max_output_tokens": tokens}),
        Api::NativeGenerate => {
            json!({"text": prompt, "sampling_params": {"max_new_tokens": tokens}})
        }
        Api::Generate => {
            json!({"token_ids": prompt.as_bytes(), "sampling_params": {"max_tokens": tokens}})
        }
    };
    (body["model"], body["stream"]) = ("sim".into(), stream.into());
    body
}

/// What one worker alone would generate.
pub fn expected_text(api: Api, body: &Value, tokens: u64) -> String {
    model::text(request::digests(api, body)[0], tokens)
}

#[derive(Clone, Debug, PartialEq)]
pub enum Ending {
    Finished,
    /// The data of the stream's error event.
    Error(Value),
    /// A stream that stops with neither.
    Unmarked,
}

#[derive(Debug)]
pub struct Generated {
    pub text: String,
    pub ending: Ending,
    /// A plain answer, or the data of each event.
    pub parts: Vec<Value>,
}

fn text_in(part: &Value) -> String {
    let places = [
        "/choices/0/text",
        "/choices/0/delta/content",
        "/choices/0/message/content",
        "/content/0/text",
        "/output/0/content/0/text",
        "/delta/text",
        "/delta",
    ];
    let native = || part.get("meta_info").and(part["text"].as_str());
    match places
        .iter()
        .find_map(|place| part.pointer(place)?.as_str())
        .or_else(native)
    {
        Some(text) => text.to_owned(),
        None => {
            let ids = part["choices"][0]["token_ids"]
                .as_array()
                .into_iter()
                .flatten();
            model::decode(ids.filter_map(|id| id.as_u64()?.try_into().ok()))
        }
    }
}

impl Generated {
    /// Panics on half an event, or on anything after a stream's end.
    pub fn parse(body: &str, is_stream: bool) -> Self {
        let json = |text: &str| {
            serde_json::from_str::<Value>(text).unwrap_or_else(|_| panic!("not JSON: {text:?}"))
        };
        if !is_stream {
            let answer = json(body);
            return Self {
                text: text_in(&answer),
                ending: Ending::Finished,
                parts: vec![answer],
            };
        }
        assert!(
            body.ends_with("\n\n"),
            "the stream ends inside an event: {body:?}"
        );
        let mut generated = Self {
            text: String::new(),
            ending: Ending::Unmarked,
            parts: Vec::new(),
        };
        for data in body.lines().filter_map(|line| line.strip_prefix("data: ")) {
            match (&generated.ending, data) {
                (Ending::Unmarked, "[DONE]") => generated.ending = Ending::Finished,
                // vLLM follows its own error event with this.
                (Ending::Error(_), "[DONE]") => {}
                (Ending::Unmarked, data) => generated.add(json(data)),
                (_, data) => panic!("the stream goes on after its end: {data}"),
            }
        }
        generated
    }

    fn add(&mut self, part: Value) {
        if part.get("error").is_some() {
            self.ending = Ending::Error(part.clone());
        } else if part["type"] == "message_stop" || part["type"] == "response.completed" {
            self.ending = Ending::Finished;
        }
        // Each event of `/generate` has all the text so far.
        if part.get("meta_info").is_some() {
            self.text.clear();
        }
        self.text += &text_in(&part);
        self.parts.push(part);
    }
}

impl Reply {
    pub fn is_stream(&self) -> bool {
        self.header("content-type")
            .is_some_and(|kind| kind.starts_with("text/event-stream"))
    }

    pub async fn generated(self) -> Generated {
        let (status, is_stream, body) = (self.status, self.is_stream(), self.text().await);
        assert_eq!(status, 200, "{body}");
        Generated::parse(&body, is_stream)
    }
}
