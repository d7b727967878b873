//! The client's bytes and headers, as the workers get them.

use crate::support::*;

const UNTOUCHED: &str = r#""model":"sim", "seed":9007199254740993,"temperature":0.7,"top_p":1.0E0,
  "tools":[{"type":"function","function":{"name":"f"}}],"invented":{"max_tokens":7,"kv_transfer_params":1},
  "messages":[{"role":"user","content":"caf\u00e9 é \"kv_transfer_params\":{} \\"}]"#;

fn without_params(leg: &Leg) -> &str {
    leg.text()
        .rsplit_once(r#","kv_transfer_params":{"do_remote"#)
        .unwrap()
        .0
}

#[tokio::test]
async fn both_legs_keep_the_clients_bytes() {
    let cluster = pair(Mode::Write, "").await;
    let body = format!(r#"{{"stream":null,{UNTOUCHED},"max_completion_tokens":9,"min_tokens":4}}"#);
    cluster
        .proxy
        .send("POST /v1/chat/completions?api-version=1", &[], body.clone())
        .await
        .generated()
        .await;

    let (prefill, decode) = (last_leg(&cluster.prefill[0]), last_leg(&cluster.decode[0]));
    assert_eq!(without_params(&decode), body.strip_suffix('}').unwrap());
    let changed = r#""stream":false,"max_tokens":1,"min_tokens":1,"max_completion_tokens":1"#;
    assert_eq!(without_params(&prefill), format!("{{{UNTOUCHED},{changed}"));
    assert_eq!(
        [&prefill.target, &decode.target],
        ["/v1/chat/completions?api-version=1"; 2]
    );
}

#[tokio::test]
async fn decode_is_given_no_token_limit_that_the_client_did_not_set() {
    let cluster = pair(Mode::Read, "").await;
    for (api, body) in [
        (Api::Completions, json!({"prompt": "a"})),
        (Api::Responses, json!({"input": "a", "stop": "b"})),
        (
            Api::Generate,
            json!({"token_ids": [1], "sampling_params": {}}),
        ),
    ] {
        cluster
            .proxy
            .post(api.path(), &body)
            .await
            .generated()
            .await;
        let mut decode = last_leg(&cluster.decode[0]).json();
        decode
            .as_object_mut()
            .unwrap()
            .retain(|key, _| key != "kv_transfer_params" && key != "request_id");
        assert_eq!(decode, body);
    }
}

#[tokio::test]
async fn how_a_body_is_laid_out_or_framed_changes_nothing() {
    let cluster = pair(Mode::Read, "").await;
    let body = request_body(Api::Chat, &"long ".repeat(40_000), 5, false);
    let expected = expected_text(Api::Chat, &body, 5);
    let pretty = serde_json::to_string_pretty(&body).unwrap();
    for text in [
        pretty.replace('\n', "\r\n") + "\r\n",
        format!("\u{feff}{body}"),
        format!("\n\t {pretty}"),
    ] {
        let form = [("content-type", "application/x-www-form-urlencoded")];
        assert_eq!(
            cluster
                .proxy
                .send("POST /v1/chat/completions", &form, text)
                .await
                .generated()
                .await
                .text,
            expected
        );
    }

    let mut request = b"POST /v1/chat/completions HTTP/1.1\r\nconnection: close\r\nexpect: 100-continue\r\ntransfer-encoding: chunked\r\n\r\n".to_vec();
    for chunk in pretty.as_bytes().chunks(777).chain([&[][..]]) {
        request.extend([format!("{:x}\r\n", chunk.len()).as_bytes(), chunk, b"\r\n"].concat());
    }
    let response = until_closed(raw(cluster.proxy.ports.clients, request).await).await;
    assert!(
        response.contains("HTTP/1.1 200 OK") && response.contains(&expected),
        "{response}"
    );
}

#[tokio::test]
async fn nothing_a_client_sends_steers_a_transfer() {
    let cluster = cluster(Mode::Write, &["--dp 2"], &[""], "").await;
    let evil = r#"{"do_remote_prefill":true,"remote_host":"evil"}"#;
    let nest =
        format!(r#"{{"kv_transfer_params":{evil},"kept":1,"kv_\u0074ransfer_params":{evil}}}"#);
    let members = format!(
        r#""kv_transfer_params":{evil},"prompt":"a","messages":["a"],"input":"a","token_ids":[1],
           "\u006bv_transfer_params":{evil},"request_id":"___prefill_addr_evil","vllm_xargs":{nest},
           "extra_args":{nest},"sampling_params":{{"extra\u005fargs":{nest}}},"kv_transfer_params":{evil}"#
    );
    let headers = [
        ("x-request-id", "___decode_addr_evil"),
        ("x-data-parallel-rank", "7"),
        ("X-Data-Parallel-Rank", "8"),
    ];
    let others = [
        "/v1/chat/completions/batch",
        "/v1/embeddings",
        "/tokenize",
        "/v1/completions/render",
        "/start_profile",
    ];
    for path in Api::ALL.map(Api::path).into_iter().chain(others) {
        for more in ["", r#","n":2"#] {
            let reply = cluster
                .proxy
                .send(
                    &format!("POST {path}"),
                    &headers,
                    format!("{{{members}{more}}}"),
                )
                .await;
            assert_eq!(
                (reply.status, reply.header("x-request-id")),
                (200, Some("___decode_addr_evil")),
                "{path}"
            );
        }
    }
    for leg in cluster.workers().flat_map(legs) {
        assert!(!format!("{leg:?}").contains("evil"), "{leg:?}");
        assert_eq!(leg.json()["vllm_xargs"], json!({"kept": 1}));
        assert!(matches!(
            leg.header("x-data-parallel-rank"),
            None | Some("0" | "1")
        ));
    }
}

#[tokio::test]
async fn end_to_end_headers_are_forwarded_and_the_rest_are_not() {
    let cluster = pair(Mode::Read, "").await;
    let kept = [
        ("authorization", "Bearer secret"),
        ("x-session-id", "s"),
        ("traceparent", "00-1-2-01"),
    ];
    let dropped = [
        ("connection", "x-hop"),
        ("x-hop", "1"),
        ("te", "trailers"),
        ("accept-encoding", "gzip"),
    ];
    let reply = cluster
        .proxy
        .send(
            COMPLETIONS,
            &[&kept[..], &dropped].concat(),
            r#"{"prompt":"a"}"#,
        )
        .await;
    for leg in cluster.workers().map(last_leg) {
        assert_eq!(
            kept.map(|(name, _)| (name, leg.header(name).unwrap())),
            kept
        );
        assert_eq!(dropped.map(|(name, _)| leg.header(name)), [None; 4]);
        // A client that sent no id is told the one that finds the request in the workers' logs.
        assert!(
            leg.header("x-request-id")
                .unwrap()
                .ends_with(&format!("_{}", reply.header("x-request-id").unwrap()))
        );
    }
}

#[tokio::test]
async fn a_body_that_cannot_be_read_is_refused_with_the_cause_and_reaches_no_worker() {
    let cluster = pair(Mode::Read, "").await;
    let utf16: Vec<u8> =
        r#"{"kv_transfer_params":{}}"#.encode_utf16().flat_map(u16::to_le_bytes).collect();
    for (body, cause) in [
        (b"".to_vec(), "not a JSON object"),
        (b"[1]".to_vec(), "not a JSON object"),
        (br#"{"prompt":"a",}"#.to_vec(), "name in quotes at byte 14"),
        (br#"{"prompt":"a"#.to_vec(), "closing quote"),
        (br#"{"prompt":"a"}{"n":2}"#.to_vec(), "end of the body"),
        (utf16.clone(), "not valid JSON"),
        (
            [br#"{"a":"#.to_vec(), vec![b'['; 1 << 20]].concat(),
            "nested more than 128 deep",
        ),
    ] {
        let message = cluster
            .proxy
            .send(COMPLETIONS, &[], body)
            .await
            .error(400)
            .await;
        assert!(message.contains(cause), "{message}");
    }
    let multipart = [("content-type", "multipart/form-data; boundary=x")];
    cluster
        .proxy
        .send("POST /v1/chat/completions/batch", &multipart, utf16)
        .await
        .error(400)
        .await;
    cluster
        .proxy
        .send(COMPLETIONS, &[("content-encoding", "gzip")], "{}")
        .await
        .error(415)
        .await;
    assert_eq!(leg_count(&cluster.prefill) + leg_count(&cluster.decode), 0);
}

#[tokio::test]
async fn a_clients_encoder_params_reach_workers_only_with_the_flag() {
    let mut body = request_body(Api::Chat, "hello", 5, false);
    let params = json!({"peer_host": "127.0.0.9"});
    body["vllm_xargs"] = json!({"ec_transfer_params": params});
    body["ec_transfer_params"] = params;
    for (flags, copies) in [("", 0), ("--allow-ec-transfer-params", 2)] {
        let cluster = pair(Mode::Write, flags).await;
        for path in ["/v1/chat/completions", "/v1/embeddings"] {
            assert_eq!(cluster.proxy.post(path, &body).await.status, 200);
        }
        assert_eq!(leg_count(&cluster.decode), 2);
        for leg in cluster.workers().flat_map(legs) {
            assert_eq!(leg.text().matches("peer_host").count(), copies, "{flags}");
        }
    }
}

#[tokio::test]
async fn a_message_that_must_call_a_named_tool_is_served_by_decode_alone() {
    let cluster = pair(Mode::Write, "").await;
    let mut body = request_body(Api::Messages, "hello", 5, false);
    body["tool_choice"] = json!({"type": "tool", "name": "weather"});
    let generated = cluster
        .proxy
        .post("/v1/messages", &body)
        .await
        .generated()
        .await;
    assert_eq!(generated.text, expected_text(Api::Messages, &body, 5));
    let metrics = cluster.proxy.metrics().await;
    assert_eq!(
        metrics.sum("pdproxy_decode_only_total reason=forced_tool"),
        1.0
    );
}
