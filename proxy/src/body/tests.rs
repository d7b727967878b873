//! Tests the scanner and the splicer, on generated bodies and on chosen ones.

use bytes::Bytes;
use proptest::prelude::*;

use super::{shape::DecodeOnlyReason::*, *};
use crate::{
    body::json::{oracle, scan::MAX_DEPTH},
    util::testing::seeded,
};

fn scan(text: &str) -> Result<JsonBody, ScanError> {
    JsonBody::scan(Bytes::copy_from_slice(text.as_bytes()))
}

fn text(chunks: Chunks) -> String {
    String::from_utf8(chunks.flatten().collect()).unwrap()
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
    let member = (
        space(),
        prop::sample::select(keys.to_vec()),
        space(),
        value,
        space(),
    )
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
    for length in crate::body::json::scan::WINDOW - 3..crate::body::json::scan::WINDOW + 3 {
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
    let source = Bytes::from(format!(
        r#"{{"prompt":"{}","stream":true}}"#,
        "x".repeat(5000)
    ));
    let changes = Changes {
        params: Some("{}"),
        ..Changes::default()
    };
    let mut leg =
        JsonBody::scan(source.clone())
            .unwrap()
            .leg(Api::Completions, Output::Prefill, changes);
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
    let cases = [
        (
            Api::Responses,
            r#"{"tools":[{"\u0074ype" : "\u0077eb_search_preview"}]}"#,
            Some(ServerTools),
        ),
        (
            Api::Responses,
            r#"{"tools":[{"type":"function","type":"mcp"}]}"#,
            Some(ServerTools),
        ),
        (
            Api::Responses,
            r#"{"tools":[{"type":7}]}"#,
            Some(ServerTools),
        ),
        (
            Api::Responses,
            r#"{"tools":["function"]}"#,
            Some(ServerTools),
        ),
        (Api::Responses, r#"{"tools":{}}"#, Some(ServerTools)),
        (
            Api::Responses,
            r#"{"tools":[ {}, {"parameters":{"type":"mcp"}} ]}"#,
            None,
        ),
        (Api::Responses, r#"{"tools":[]}"#, None),
        (Api::Responses, r#"{"tools":null}"#, None),
        (
            Api::Responses,
            r#"{"tools":[{"type":"function"},{"type":"mcp"}]}"#,
            Some(ServerTools),
        ),
        (
            Api::Responses,
            r#"{"tools":[{"type":"function","name":"mcp"}]}"#,
            None,
        ),
        (
            Api::Completions,
            r#"{"prompt":"a,b","n":1,"echo":true,"logprobs":null}"#,
            None,
        ),
        (
            Api::Completions,
            r#"{"prompt":[1,2,3],"n":null,"logprobs":2}"#,
            None,
        ),
        (
            Api::Completions,
            r#"{"prompt":[ [1,2] ],"use_beam_search":false}"#,
            None,
        ),
        (
            Api::Completions,
            r#"{"prompt":["a\",\"b"],"n":2,"n":1}"#,
            None,
        ),
        (
            Api::Completions,
            r#"{"prompt":["a" , "b"]}"#,
            Some(PromptList),
        ),
        (
            Api::Completions,
            r#"{"prompt":[[1],[2]]}"#,
            Some(PromptList),
        ),
        (
            Api::Completions,
            r#"{"prompt":"a","prompt_embeds":"QQ=="}"#,
            Some(PromptList),
        ),
        (Api::Completions, r#"{"n":"2"}"#, Some(SeveralChoices)),
        (Api::Completions, r#"{"\u006e":2.0}"#, Some(SeveralChoices)),
        (
            Api::Completions,
            r#"{"echo":1,"logprobs":0}"#,
            Some(PromptLogprobs),
        ),
        (Api::Chat, r#"{"prompt_logprobs":0}"#, Some(PromptLogprobs)),
        (Api::Chat, r#"{"echo":true}"#, Some(PromptLogprobs)),
        (Api::Chat, r#"{"use_beam_search":"yes"}"#, Some(BeamSearch)),
        (
            Api::Generate,
            r#"{"sampling_params":{"n":3}}"#,
            Some(SeveralChoices),
        ),
        (
            Api::Generate,
            r#"{"sampling_params":{"prompt_logprobs":1}}"#,
            Some(PromptLogprobs),
        ),
        (
            Api::Responses,
            r#"{"previous_response_id":"resp_1"}"#,
            Some(StoredState),
        ),
        (
            Api::Responses,
            r#"{"previous_response_id":null,"background":false}"#,
            None,
        ),
    ];
    for (api, body, reason) in cases {
        assert_eq!(
            scan(body).unwrap().decode_only_reason(api),
            reason,
            "{body}"
        );
    }
}

#[test]
fn only_a_named_tool_in_messages_forgoes_the_transfer() {
    #[rustfmt::skip]
    let cases = [
        (Api::Messages, r#"{"tool_choice":{"name":"f","type":"t\u006fol"}}"#, Some(ForcedTool)),
        (Api::Messages, r#"{"tool_choice":{"type":"auto","name":"tool"}}"#, None),
        (Api::Messages, r#"{"tool_choice":"tool"}"#, None),
        (Api::Chat, r#"{"tool_choice":{"type":"tool"}}"#, None),
    ];
    for (api, body, reason) in cases {
        assert_eq!(
            scan(body).unwrap().decode_only_reason(api),
            reason,
            "{body}"
        );
    }
}

#[test]
fn only_truncation_to_what_fits_depends_on_the_leg() {
    for (api, body, depends) in [
        (Api::Completions, r#"{"truncate_prompt_tokens":-1}"#, true),
        (Api::Chat, r#"{"truncate_prompt_tokens":"-1"}"#, true),
        (Api::Chat, r#"{"truncate_prompt_tokens":100}"#, false),
        (Api::Chat, r#"{"truncate_prompt_tokens":null}"#, false),
        (Api::Responses, r#"{"truncation":"auto"}"#, true),
        (Api::Responses, r#"{"truncation":null}"#, true),
        (Api::Responses, r#"{"truncation":"disabled"}"#, false),
        (Api::Responses, "{}", false),
    ] {
        assert_eq!(scan(body).unwrap().truncates_to_fit(api), depends, "{body}");
    }
}

#[test]
fn the_limit_on_output_is_read_where_each_api_has_it() {
    let body = r#"{"max_tokens":1,"max_completion_tokens":2,"max_output_tokens":3,
                   "sampling_params":{"max_tokens":4}}"#;
    let limits = [Api::Completions, Api::Chat, Api::Responses, Api::Generate]
        .map(|api| scan(body).unwrap().max_tokens(api));
    assert_eq!(limits, [1, 2, 3, 4].map(Some));
    assert_eq!(scan("{}").unwrap().max_tokens(Api::Completions), Some(16));
    for body in ["{}", r#"{"max_tokens":null}"#, r#"{"max_tokens":"9"}"#] {
        assert_eq!(scan(body).unwrap().max_tokens(Api::Chat), None);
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
        let settings = scan(body).unwrap().stream_settings(Api::Chat);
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
        let settings = scan(body).unwrap().stream_settings(Api::Chat);
        assert_eq!(settings.unwrap().lag, lag, "{body}");
    }
}
