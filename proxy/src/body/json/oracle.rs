//! Checks the scanner and the splicer against `serde_json`, for property tests and fuzzing.

use bytes::Bytes;
use serde_json::{Map, Value, json};

use crate::{
    body::{Api, Changes, Chunks, JsonBody, Output, ScanError},
    engine::vllm::leg,
};

/// Panics if the scanner refuses what `serde_json` takes, or a leg differs from the same edits
/// made on a tree.
pub(crate) fn check(input: &[u8]) {
    let scanned = JsonBody::scan(Bytes::copy_from_slice(input));
    let tree = serde_json::from_slice::<Map<String, Value>>(input);
    let (body, mut tree) = match (scanned, tree) {
        (Ok(body), Ok(tree)) => (body, tree),
        (Err(ScanError::TooManyRepeats), _) | (Err(_), Err(_)) => return,
        (Err(error), Ok(_)) => panic!("refused valid JSON: {error}"),
        (Ok(body), Err(_)) => return check_lenient(input, &body),
    };
    tree.remove("request_id");
    strip_params(&mut tree);
    assert_eq!(parse(body.sanitized()), tree);

    let changes = Changes {
        params: Some(r#"{"transfer_id":"tx"}"#),
        nests_params: true,
        ..Changes::default()
    };
    tree.insert("kv_transfer_params".into(), json!({"transfer_id": "tx"}));
    assert_eq!(
        parse(leg::body(&body, Api::Chat, Output::AsAsked, changes)),
        tree
    );

    tree.remove("stream_options");
    tree.insert("stream".into(), false.into());
    if let Some(Value::Object(sampling)) = tree.get_mut("sampling_params") {
        if body.has_several_choices(Api::Generate) {
            sampling.retain(|name, _| name != "n" && name != "best_of");
        }
        sampling.insert("max_tokens".into(), 1.into());
        sampling.insert("min_tokens".into(), 1.into());
        let extra_args = sampling.entry("extra_args").or_insert(Value::Null);
        if !extra_args.is_object() {
            *extra_args = json!({});
        }
        extra_args["kv_transfer_params"] = json!({"transfer_id": "tx"});
    }
    let prefill = leg::body(&body, Api::Generate, Output::Prefill, changes);
    assert_eq!(parse(prefill), tree);
    body.decode_only_reason(Api::Completions);
}

/// The scanner may be more lenient only about strings, Python's special numbers and depth.
fn check_lenient(input: &[u8], body: &JsonBody) {
    let sanitized: Vec<u8> = body.sanitized().flatten().collect();
    assert!(JsonBody::scan(sanitized.into()).is_ok());
    let plain = |byte: &u8| matches!(byte, b' '..=b'~') && !b"\\NI".contains(byte);
    if input.iter().all(plain) {
        let ignored = serde_json::from_slice::<serde::de::IgnoredAny>(input);
        assert!(ignored.is_ok(), "took invalid JSON");
    }
}

fn strip_params(object: &mut Map<String, Value>) {
    object.remove("kv_transfer_params");
    object.remove("ec_transfer_params");
    for key in ["extra_args", "sampling_params", "vllm_xargs"] {
        if let Some(Value::Object(inner)) = object.get_mut(key) {
            strip_params(inner);
        }
    }
}

fn parse(chunks: Chunks) -> Map<String, Value> {
    let length = chunks.len();
    let bytes: Vec<u8> = chunks.flatten().collect();
    assert_eq!(bytes.len(), length);
    serde_json::from_slice(&bytes).expect("a leg is valid JSON")
}
