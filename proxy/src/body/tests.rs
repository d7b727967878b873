//! Tests the scanner and the splicer, on generated bodies and on chosen ones.

use bytes::Bytes;
use proptest::prelude::*;

use super::{
    Api::{Chat, Completions, Generate, Messages, Responses},
    shape::DecodeOnlyReason::*,
    *,
};
use crate::{
    body::json::{
        oracle,
        scan::{MAX_DEPTH, WINDOW},
    },
    util::testing::seeded,
};

fn scan(text: &str) -> Result<JsonBody, ScanError> {
    JsonBody::scan(Bytes::copy_from_slice(text.as_bytes()))
}

fn text(chunks: Chunks) -> String {
    String::from_utf8(chunks.flatten().collect()).unwrap()
}

#[track_caller]
fn assert_reason(api: Api, body: &str, expected: Option<DecodeOnlyReason>) {
    let found = scan(body).unwrap().decode_only_reason(api);
    assert_eq!(found, expected, "{body}");
}

fn space() -> impl Strategy<Value = &'static str> {
    prop::sample::select(&["", "", " ", "\r\n\t"][..])
}

fn object_of(value: impl Strategy<Value = String>) -> impl Strategy<Value = String> {
    let keys = [
        "kv_transfer_params",
        r"kv\u005ftransfer_params",
        "ec_transfer_params",
        "tool_choice",
        "request_id",
        "stream",
        "stream_options",
        "sampling_params",
        "extra_args",
        r"vllm_\u0078args",
        "max_tokens",
        "prompt",
        "tools",
        "type",
        "session_params",
        "other",
        r#"a\"b"#,
        "",
    ];
    let key = prop::sample::select(keys.to_vec());
    let member = (space(), key, space(), value, space())
        .prop_map(|(a, key, b, value, c)| format!("{a}\"{key}\"{b}:{b}{value}{c}"));
    (prop::collection::vec(member, 0..6), space())
        .prop_map(|(members, end)| format!("{{{}{end}}}", members.join(",")))
}

fn any_body() -> impl Strategy<Value = String> {
    let leaf = prop_oneof![
        r#"[a-c"\\{}\[\],:é\n]{0,8}"#.prop_map(|text| serde_json::Value::from(text).to_string()),
        r"-?(0|[1-9][0-9]{0,17})(\.[0-9]{1,3})?([eE][-+]?[0-9])?|true|false|null",
        Just(format!("\"{}\"", "long ".repeat(300))),
    ];
    object_of(leaf.prop_recursive(3, 24, 4, |inner| {
        let list = prop::collection::vec(inner.clone(), 0..4);
        prop_oneof![
            list.prop_map(|items| format!("[{}]", items.join(" ,"))),
            object_of(inner)
        ]
    }))
}

proptest! {
    #![proptest_config(seeded(512))]

    #[test]
    fn legs_equal_the_same_edits_on_a_tree(body in any_body()) {
        prop_assert!(scan(&body).is_ok());
        oracle::check(body.as_bytes());
    }

    #[test]
    fn damaged_bodies_are_judged_as_serde_json_judges_them(
        body in any_body(),
        at in any::<prop::sample::Index>(),
        byte in prop::sample::select(&b"{}[]\",:\\0-e. x"[..]),
    ) {
        let mut bytes = body.into_bytes();
        let at = at.index(bytes.len());
        oracle::check(&bytes[..at]);
        bytes[at] = byte;
        oracle::check(&bytes);
    }

    #[test]
    fn damage_anywhere_in_a_long_list_or_text_is_judged_alike(
        prompt in prop_oneof![
            r"\[((0|[1-9][0-9]{0,5}), ?){40,120}7\]",
            r#""([a-z]{0,30}(\\"|\\\\|\\n){1,3}){20,40}""#,
        ],
        at in any::<prop::sample::Index>(),
        byte in prop::sample::select(&b"]\",\\0-e. "[..]),
    ) {
        let mut bytes = format!(r#"{{"prompt":{prompt},"request_id":"{}"}}"#, "1,".repeat(50)).into_bytes();
        prop_assert!(JsonBody::scan(bytes.clone().into()).is_ok());
        oracle::check(&bytes);
        *at.get_mut(&mut bytes) = byte;
        oracle::check(&bytes);
    }
}

#[test]
fn a_value_may_end_anywhere_near_the_edge_of_a_window() {
    for length in WINDOW - 3..WINDOW + 3 {
        let text = "a".repeat(length);
        let ids = format!("[1{}{}]", "0".repeat(length % 2), ",7".repeat(length / 2));
        for prompt in [format!(r#""{text}""#), format!(r#""\"{text}\"""#), ids] {
            oracle::check(format!(r#"{{"prompt":{prompt},"request_id":"a"}}"#).as_bytes());
        }
    }
}

#[test]
fn a_body_with_nothing_to_remove_stays_byte_for_byte() {
    let body =
        " {\r\n \"seed\" : 9007199254740993, \"vllm_xargs\": { \"a\": 0.70 } ,\"b\":-Infinity }\n";
    assert_eq!(text(scan(body).unwrap().sanitized()), body);
}

#[test]
fn a_long_prompt_is_shared_rather_than_copied() {
    let prompt = "x".repeat(5000);
    let source = Bytes::from(format!(r#"{{"prompt":"{prompt}","stream":true}}"#));
    let changes = Changes {
        params: Some("{}"),
        ..Changes::default()
    };
    let body = JsonBody::scan(source.clone()).unwrap();
    let mut leg = crate::engine::vllm::leg::body(&body, Completions, Output::Prefill, changes);
    assert!(leg.any(|chunk| chunk.len() > 5000 && source.as_ptr_range().contains(&chunk.as_ptr())));
}

#[test]
fn nesting_and_repeats_are_bounded() {
    let nested = |depth| format!("{{\"a\":{}{}}}", "[".repeat(depth), "]".repeat(depth));
    assert!(scan(&nested(MAX_DEPTH - 1)).is_ok());
    assert_eq!(scan(&nested(MAX_DEPTH)).err(), Some(ScanError::TooDeep));
    let repeated = format!("{{{}\"n\":1}}", "\"n\":1,".repeat(300));
    assert_eq!(scan(&repeated).err(), Some(ScanError::TooManyRepeats));
}

#[test]
fn only_single_sequences_without_prompt_logprobs_get_a_transfer() {
    for body in [
        r#"{"tools":[{"\u0074ype" : "\u0077eb_search_preview"}]}"#,
        r#"{"tools":[{"type":"function","type":"mcp"}]}"#,
        r#"{"tools":[{"type":7}]}"#,
        r#"{"tools":["function"]}"#,
        r#"{"tools":{}}"#,
        r#"{"tools":[{"type":"function"},{"type":"mcp"}]}"#,
    ] {
        assert_reason(Responses, body, Some(ServerTools));
    }
    for body in [
        r#"{"tools":[ {}, {"parameters":{"type":"mcp"}} ]}"#,
        r#"{"tools":[]}"#,
        r#"{"tools":null}"#,
        r#"{"tools":[{"type":"function","name":"mcp"}]}"#,
        r#"{"previous_response_id":null,"background":false}"#,
    ] {
        assert_reason(Responses, body, None);
    }
    assert_reason(
        Responses,
        r#"{"previous_response_id":"resp_1"}"#,
        Some(StoredState),
    );
    for body in [
        r#"{"prompt":"a,b","n":1,"echo":true,"logprobs":null}"#,
        r#"{"prompt":[1,2,3],"n":null,"logprobs":2}"#,
        r#"{"prompt":[ [1,2] ],"use_beam_search":false}"#,
        r#"{"prompt":["a\",\"b"],"n":2,"n":1}"#,
    ] {
        assert_reason(Completions, body, None);
    }
    for body in [
        r#"{"prompt":["a" , "b"]}"#,
        r#"{"prompt":[[1],[2]]}"#,
        r#"{"prompt":"a","prompt_embeds":"QQ=="}"#,
    ] {
        assert_reason(Completions, body, Some(PromptList));
    }
    for body in [r#"{"n":"2"}"#, r#"{"\u006e":2.0}"#] {
        assert_reason(Completions, body, Some(SeveralChoices));
    }
    assert_reason(
        Completions,
        r#"{"echo":1,"logprobs":0}"#,
        Some(PromptLogprobs),
    );
    for body in [r#"{"prompt_logprobs":0}"#, r#"{"echo":true}"#] {
        assert_reason(Chat, body, Some(PromptLogprobs));
    }
    assert_reason(Chat, r#"{"use_beam_search":"yes"}"#, Some(BeamSearch));
    let body = r#"{"sampling_params":{"n":3}}"#;
    assert_reason(Generate, body, Some(SeveralChoices));
    let body = r#"{"sampling_params":{"prompt_logprobs":1}}"#;
    assert_reason(Generate, body, Some(PromptLogprobs));
}

#[test]
fn only_a_named_tool_in_messages_forgoes_the_transfer() {
    #[rustfmt::skip]
    let cases = [
        (Messages, r#"{"tool_choice":{"name":"f","type":"t\u006fol"}}"#, Some(ForcedTool)),
        (Messages, r#"{"tool_choice":{"type":"auto","name":"tool"}}"#, None),
        (Messages, r#"{"tool_choice":"tool"}"#, None),
        (Chat, r#"{"tool_choice":{"type":"tool"}}"#, None),
    ];
    for (api, body, reason) in cases {
        assert_reason(api, body, reason);
    }
}

#[test]
fn only_truncation_to_what_fits_depends_on_the_leg() {
    for (api, body, depends) in [
        (Completions, r#"{"truncate_prompt_tokens":-1}"#, true),
        (Chat, r#"{"truncate_prompt_tokens":"-1"}"#, true),
        (Chat, r#"{"truncate_prompt_tokens":100}"#, false),
        (Chat, r#"{"truncate_prompt_tokens":null}"#, false),
        (Responses, r#"{"truncation":"auto"}"#, true),
        (Responses, r#"{"truncation":null}"#, true),
        (Responses, r#"{"truncation":"disabled"}"#, false),
        (Responses, "{}", false),
    ] {
        assert_eq!(scan(body).unwrap().truncates_to_fit(api), depends, "{body}");
    }
}

#[test]
fn the_limit_on_output_is_read_where_each_api_has_it() {
    let body = r#"{"max_tokens":1,"max_completion_tokens":2,"max_output_tokens":3,
                   "sampling_params":{"max_tokens":4}}"#;
    let limits =
        [Completions, Chat, Responses, Generate].map(|api| scan(body).unwrap().max_tokens(api));
    assert_eq!(limits, [1, 2, 3, 4].map(Some));
    assert_eq!(scan("{}").unwrap().max_tokens(Completions), Some(16));
    for body in ["{}", r#"{"max_tokens":null}"#, r#"{"max_tokens":"9"}"#] {
        assert_eq!(scan(body).unwrap().max_tokens(Chat), None);
    }
}

#[test]
fn a_setting_that_would_start_afresh_keeps_a_stream_from_being_resumed() {
    for (body, expected) in [
        (
            r#"{"presence_penalty":0.0,"bad_words":[],"echo":false}"#,
            "ok",
        ),
        (
            r#"{"response_format":{"type":"text"},"tool_choice":"auto"}"#,
            "ok",
        ),
        (r#"{"n":2}"#, "several_sequences"),
        (
            r#"{"frequency_penalty":0,"frequency_penalty":1}"#,
            "penalty",
        ),
        (r#"{"tool_choice":"required"}"#, "grammar"),
        (r#"{"structured_outputs":{"regex":"a"}}"#, "grammar"),
        (r#"{"thinking_token_budget":0}"#, "other_setting"),
        (r#"{"prompt_logprobs":0}"#, "other_setting"),
        (r#"{"max_tokens":"9"}"#, "other_setting"),
        (r#"{"stop":[1]}"#, "other_setting"),
    ] {
        let settings = scan(body).unwrap().stream_settings(Chat);
        let result = settings.map_or_else(Unresumable::label, |_| "ok");
        assert_eq!(result, expected, "{body}");
    }
}

#[test]
fn text_lags_by_one_character_less_than_the_longest_stop_string() {
    for (body, lag) in [
        ("{}", 0),
        (r#"{"stop":"今天天气"}"#, 3),
        (r#"{"stop":["a","abc"]}"#, 2),
        (r#"{"stop":"abc","include_stop_str_in_output":true}"#, 0),
    ] {
        let settings = scan(body).unwrap().stream_settings(Chat);
        assert_eq!(settings.unwrap().lag, lag, "{body}");
    }
}
