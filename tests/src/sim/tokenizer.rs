//! The simulated tokenizer and chat template.

use serde_json::Value;

/// The simulated tokenizer packs this many bytes into a token.
pub const BYTES_PER_TOKEN: usize = 4;

fn write(value: &Value, bytes: &mut Vec<u8>) {
    match value {
        Value::String(text) => bytes.extend(text.as_bytes()),
        Value::Number(id) => bytes.extend((id.as_u64().unwrap_or(0) as u32).to_le_bytes()),
        Value::Array(items) => items.iter().for_each(|item| write(item, bytes)),
        Value::Object(members) => members.values().for_each(|member| write(member, bytes)),
        Value::Null | Value::Bool(_) => {}
    }
}

/// The tokens of a request in any API.
pub(super) fn render(body: &Value) -> Vec<u32> {
    // Chat ignores these ids without a word if it is to echo its prompt.
    let given = &body["kv_transfer_params"]["prompt_token_ids"];
    if given.is_array() && body["echo"] != true {
        return tokenize([given]);
    }
    let keys = [
        "tools",
        "system",
        "instructions",
        "messages",
        "input",
        "prompt",
        "token_ids",
    ];
    // In Responses, `text` is an object that gives the format.
    let text = Some(&body["text"]).filter(|text| text.is_string());
    let mut tokens = tokenize(keys.map(|key| &body[key]).into_iter().chain(text));
    if let Some(length) = body["truncate_prompt_tokens"].as_u64()
        && body["truncation_side"] == "right"
    {
        tokens.truncate(length as usize);
    }
    tokens
}

pub(super) fn tokenize<'a>(values: impl IntoIterator<Item = &'a Value>) -> Vec<u32> {
    let mut bytes = Vec::new();
    values
        .into_iter()
        .for_each(|value| write(value, &mut bytes));
    let pack = |bytes: &[u8]| {
        bytes
            .iter()
            .rev()
            .fold(0, |id, &byte| id << 8 | u32::from(byte))
    };
    bytes.chunks(BYTES_PER_TOKEN).map(pack).collect()
}
