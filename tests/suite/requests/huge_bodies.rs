//! A huge body costs no memory beyond its own size, and is not read at length on a shard.

use crate::support::*;

const SIZE: usize = 24 << 20;

/// Repeats `filler` between `start` and `end`, up to about [`SIZE`] bytes.
fn body(start: &str, filler: &[u8], end: &str) -> Vec<u8> {
    [
        start.as_bytes(),
        &filler.repeat(SIZE / filler.len()),
        end.as_bytes(),
    ]
    .concat()
}

#[tokio::test]
async fn no_part_of_a_body_is_copied_or_parsed_into_memory() {
    let form = "--b\r\nContent-Disposition: form-data; name=\"model\"\r\n\r\n";
    let mut copied = Vec::new();
    for (path, start, filler, end, status) in [
        ("/v1/responses", r#"{"tools":["#, &b"{},"[..], "{}]}", 503),
        (
            "/v1/responses",
            r#"{"tools":[{"type":""#,
            b"a",
            r#""}]}"#,
            503,
        ),
        (
            "/v1/responses",
            r#"{"previous_response_id":""#,
            b"a",
            r#""}"#,
            400,
        ),
        ("/v1/completions", r#"{"stream":""#, b"\xff", r#""}"#, 503),
        (
            "/v1/completions",
            r#"{"session_params":{"\n"#,
            b"a",
            r#"":1}}"#,
            503,
        ),
        ("/v1/audio/transcriptions", form, b"a", "\r\n--b--", 503),
        ("/workers", r#"{"url":""#, b"a", r#""}"#, 400),
    ] {
        let proxy = proxy("--worker-urls --policy consistent_hash").await;
        let before = proxy.process.memory("VmHWM");
        let content_type = match start == form {
            true => "multipart/form-data; boundary=b",
            false => "application/json",
        };
        let (line, headers) = (format!("POST {path}"), [("content-type", content_type)]);
        let reply = proxy.send(&line, &headers, body(start, filler, end)).await;
        assert_eq!(reply.status, status, "{start}");
        let growth = (proxy.process.memory("VmHWM") - before) as usize;
        if growth > SIZE * 3 / 2 {
            copied.push(format!("{start} took {} MiB", growth >> 20));
        }
    }
    assert!(copied.is_empty(), "{copied:#?}");
}

/// Sends a body that is just large enough to go to a helper, and counts the instructions.
async fn instructions(path: &str, body: String, status: u16) -> Instructions {
    let (callgrind, command) = Callgrind::of(BINARY);
    let flags = "--worker-urls --policy consistent_hash";
    let mut proxy = Proxy::spawn(command, Ports::free(), flags).started().await;
    let reply = proxy.send(&format!("POST {path}"), &[], body).await;
    assert_eq!(reply.status, status);
    drop(reply);
    callgrind.count(&mut proxy).await
}

/// A helper thread scans each of these bodies once. A shard that read the same bytes again would
/// do work of the same order as the helper.
#[tokio::test]
async fn a_shard_does_not_read_a_body_again_after_a_helper_has_scanned_it() {
    if !has_programs(&["valgrind"]) {
        return;
    }
    const HUGE: usize = 3 << 20;
    // Nobody reads beyond this one's first byte, so it costs only its upload.
    let upload = instructions("/v1/completions", "x".repeat(HUGE), 400).await;
    for (path, start, filler, end) in [
        ("/v1/responses", r#"{"tools":[{"a":["#, "0.5,", "0]}]}"),
        ("/v1/completions", r#"{"prompt":[["#, "0.5,", "0],[1]]}"),
        (
            "/v1/completions",
            r#"{"session_params":{"a":["#,
            "0.5,",
            "0]}}",
        ),
        ("/v1/embeddings", "{", " ", r#""input":"a"}"#),
    ] {
        let body = [start, &filler.repeat(HUGE / filler.len()), end].concat();
        let all = instructions(path, body, 503).await;
        let (shard, helper) = (all.shard - upload.shard, all.helpers - upload.helpers);
        assert!(
            shard.max(0.0) < helper / 6.0,
            "{start}: {all:?}, {upload:?}"
        );
    }
}
