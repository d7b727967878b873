use bytes::{Buf, Bytes};
use hyper::{
    HeaderMap, Method,
    header::{AUTHORIZATION, CONTENT_LENGTH, COOKIE, HOST, HeaderValue},
    http::uri::PathAndQuery,
};
use proptest::prelude::*;

use super::{
    BodyProgress, HeadParser, WireRequest,
    body::{MAX_FRAMING, MAX_TRAILERS},
    head::MAX_HEAD,
    oracle::{check_any_split, read},
};

const CHUNKED: &str = "HTTP/1.1 200 OK\r\ntransfer-encoding: chunked\r\n\r\n";

fn head() -> impl Strategy<Value = String> {
    let header = "(Content-Length: (0|3|3|12|3, 3|3, 4|\\+3|-1|x|)|transfer-encoding: (chunked|Chunked|gzip, chunked|chunked, gzip)|connection: (close|keep-alive)|x-a:( b| é|)|x b: c)\r\n";
    let head = format!(
        "(HTTP/1\\.1 10[013] Go on\r\n\r\n)?HTTP/1\\.[1110] (200 OK|200 OK|200|204 No Content|304 Same|503 Busy|099 X)\r\n({header}){{0,3}}\r\n"
    );
    prop::string::string_regex(&head).unwrap()
}

const CHUNKS: &str = "(3\r\nabc\r\n|00A\r\n0123\r\n6789\r\n|1 ;a=\"b\"\r\n\n\r\n){0,5}0(;last)?\r\n(x-sum: 1\r\n){0,2}\r\n";

proptest! {
    #![proptest_config(crate::util::testing::seeded(2048))]

    #[test]
    fn any_head_reads_as_in_hyper(
        head in head(),
        body in prop_oneof![CHUNKS, "[a-c]{0,14}"],
        steps in prop::collection::vec(0..40u8, 0..4),
    ) {
        check_any_split((head + &body).as_bytes(), &steps);
    }

    #[test]
    fn damaged_chunks_read_as_in_hyper(
        chunks in CHUNKS,
        at: prop::sample::Index,
        damage in "(\r|\n| |;|0|f|g|ffffffffffffffff){0,2}",
        removed in prop_oneof![0..3usize, Just(usize::MAX)],
        steps in prop::collection::vec(0..12u8, 0..4),
    ) {
        let (before, after) = chunks.split_at(at.index(chunks.len()));
        let after = after.get(removed..).unwrap_or_default();
        check_any_split([CHUNKED, before, &damage, after].concat().as_bytes(), &steps);
    }
}

#[test]
fn a_connection_is_used_again_only_after_an_answer_with_a_certain_end() {
    for (answer, is_reusable) in [
        ("1 200 OK\r\ncontent-length: 2\r\n\r\nok", true),
        (
            "1 200 OK\r\ntransfer-encoding: chunked\r\n\r\n2\r\nok\r\n0\r\n\r\n",
            true,
        ),
        ("1 200 OK\r\ncontent-length: 2\r\n\r\nokHTTP", false),
        (
            "1 200 OK\r\ncontent-length: 2\r\nconnection: a, Close\r\n\r\nok",
            false,
        ),
        ("0 200 OK\r\ncontent-length: 2\r\n\r\nok", false),
        ("1 200 OK\r\n\r\nok", false),
    ] {
        let (reading, found) = read([format!("HTTP/1.{answer}").as_bytes()].into_iter());
        assert_eq!((&reading.body[..], reading.is_whole), (&b"ok"[..], true));
        assert_eq!(found, is_reusable, "{answer}");
    }
}

#[test]
fn a_length_beside_chunks_is_dropped_and_ends_the_connection() {
    let answer = CHUNKED.replace("OK", "OK\r\ncontent-length: 1");
    let head = HeadParser::new(false).push(answer.as_str().into());
    let head = head.unwrap().unwrap();
    assert!(!head.response.headers().contains_key(CONTENT_LENGTH) && !head.keeps_alive);
}

#[test]
fn the_answer_to_a_head_request_has_no_body() {
    let answer = "HTTP/1.1 200 OK\r\ncontent-length: 9\r\n\r\n";
    let head = HeadParser::new(true).push(answer.into()).unwrap().unwrap();
    assert_eq!(head.decoder.status(), BodyProgress::Ended);
    assert_eq!(head.response.headers()[CONTENT_LENGTH], "9");
}

#[test]
fn heads_and_framing_are_bounded() {
    let is_whole = |answer: String| read(answer.as_bytes().chunks(1000)).0.is_whole;
    for (spare, fits) in [(100, true), (0, false)] {
        let value = "a".repeat(MAX_HEAD - spare);
        let head = format!("HTTP/1.1 200 OK\r\nx: {value}\r\n\r\n");
        assert_eq!(is_whole(head), fits);
        let value = "a".repeat(MAX_FRAMING - spare);
        assert_eq!(is_whole(format!("{CHUNKED}0;{value}\r\n\r\n")), fits);
        assert_eq!(is_whole(format!("{CHUNKED}0\r\nx: {value}\r\n\r\n")), fits);
    }
    let many_chunks = "1;x\r\na\r\n".repeat(MAX_FRAMING);
    assert!(is_whole(format!("{CHUNKED}{many_chunks}0\r\n\r\n")));
}

#[test]
fn trailers_are_counted_as_in_hyper() {
    for (count, fits) in [(MAX_TRAILERS, true), (MAX_TRAILERS + 1, false)] {
        let answer = format!("{CHUNKED}0\r\n{}\r\n", "x: 1\r\n".repeat(count.into()));
        assert_eq!(read([answer.as_bytes()].into_iter()).0.is_whole, fits);
        check_any_split(answer.as_bytes(), &[7]);
    }
}

#[test]
fn the_proxys_headers_replace_every_line_of_the_clients() {
    let value = HeaderValue::from_static;
    let passed = [
        (AUTHORIZATION, value("first")),
        (AUTHORIZATION, value("second")),
        (COOKIE, value("a")),
        (COOKIE, value("b")),
    ];
    let target = PathAndQuery::from_static("/v1/x?y=z");
    let mut request = WireRequest::new(&Method::POST, &target, Bytes::from("{}").into());
    request.add_header(&HOST, &value("worker"));
    request.add_headers(
        [(AUTHORIZATION, Some(&value("own"))), (COOKIE, None)].iter(),
        &HeaderMap::from_iter(passed),
    );
    assert_eq!(
        std::io::read_to_string(request.encode().reader()).unwrap(),
        "POST /v1/x?y=z HTTP/1.1\r\nhost: worker\r\ncookie: a\r\ncookie: b\r\n\
         authorization: own\r\ncontent-length: 2\r\n\r\n{}"
    );
}
