//! A client's connection during and after a stream that had to wait for its worker. The proxy frames
//! the rest of such a stream itself.

use crate::support::*;

const LAST_EVENT: &str = "data: [DONE]\n\n";
const LAST_CHUNK: &str = "\r\n0\r\n\r\n";

async fn paced_pair() -> Cluster {
    cluster(Mode::Read, &[""], &["--step-ms 20"], "").await
}

fn stream_request(version: &str, headers: &str) -> String {
    let body = request_body(Api::Completions, "hello", 5, true).to_string();
    let length = body.len();
    format!("{COMPLETIONS} HTTP/{version}\r\n{headers}content-length: {length}\r\n\r\n{body}")
}

#[tokio::test]
async fn a_connection_takes_more_requests_after_a_stream() {
    let cluster = paced_pair().await;
    let mut client = cluster.proxy.connect().await;
    for stream in [true, true, false, true] {
        let body = request_body(Api::Completions, "hello", 5, stream);
        let reply = client.send(COMPLETIONS, &[], body.to_string()).await;
        let generated = reply.unwrap().generated().await;
        assert_eq!(generated.text, expected_text(Api::Completions, &body, 5));
    }
    cluster.until_settled().await;
}

#[tokio::test]
async fn requests_that_come_before_or_during_a_stream_are_answered_in_order() {
    let cluster = paced_pair().await;
    let first = stream_request("1.1", "x-request-id: 1\r\n");
    let rest = stream_request("1.1", "x-request-id: 2\r\n")
        + &stream_request("1.1", "x-request-id: 3\r\nconnection: a, Close\r\n");
    for split in [0, 1, 30, rest.len()] {
        let (early, late) = rest.split_at(split);
        let mut client = raw(cluster.proxy.ports.clients, first.clone() + early).await;
        client.peek(&mut [0]).await.unwrap();
        client.write_all(late.as_bytes()).await.unwrap();
        let text = until_closed(client).await;
        let answers: Vec<_> = text.split_terminator(LAST_CHUNK).collect();
        assert_eq!(answers.len(), 3, "{text}");
        for (answer, id) in answers.into_iter().zip(1..) {
            assert!(answer.starts_with("HTTP/1.1 200"), "{text}");
            assert!(answer.contains(&format!("x-request-id: {id}\r\n")));
            assert!(answer.ends_with(LAST_EVENT), "{text}");
        }
    }
}

#[tokio::test]
async fn a_client_of_http_1_0_gets_its_stream_without_chunks() {
    let cluster = paced_pair().await;
    let client = raw(cluster.proxy.ports.clients, stream_request("1.0", "")).await;
    let text = until_closed(client).await;
    let (_, body) = text.split_once("\r\n\r\n").unwrap();
    assert!(!body.contains('\r') && body.ends_with(LAST_EVENT), "{text}");
}

#[tokio::test]
async fn a_request_with_both_chunks_and_a_length_is_its_connections_last() {
    let cluster = paced_pair().await;
    let body = request_body(Api::Completions, "hello", 5, true).to_string();
    let head = format!("{COMPLETIONS} HTTP/1.1\r\ncontent-length: 3\r\ntransfer-encoding: chunked");
    let chunks = format!("{:x}\r\n{body}{LAST_CHUNK}", body.len());
    let requests = format!("{head}\r\n\r\n{chunks}GET /health HTTP/1.1\r\n\r\n");
    let text = until_closed(raw(cluster.proxy.ports.clients, requests).await).await;
    assert!(text.ends_with(&[LAST_EVENT, LAST_CHUNK].concat()), "{text}");
}
