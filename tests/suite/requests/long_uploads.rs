//! Bodies that are long enough for the proxy to read them without hyper.

use tokio::net::TcpSocket;

use crate::support::*;

const OK: &str = "HTTP/1.1 200";

fn long_request(stream: bool, headers: &str) -> String {
    let body =
        request_body(Api::Completions, "hello", 5, stream).to_string() + &" ".repeat(300 << 10);
    format!(
        "{COMPLETIONS} HTTP/1.1\r\n{headers}content-length: {}\r\n\r\n{body}",
        body.len()
    )
}

#[tokio::test]
async fn long_and_short_requests_on_one_connection_are_answered_in_order() {
    let cluster = cluster(Mode::Read, &[""], &["--step-ms 5"], "").await;
    let requests = [
        long_request(false, "x-request-id: 0\r\n"),
        long_request(true, "x-request-id: 1\r\n"),
        "GET /health HTTP/1.1\r\nx-request-id: 2\r\n\r\n".to_owned(),
        long_request(false, "x-request-id: 3\r\nexpect: 100-continue\r\n"),
        long_request(true, "x-request-id: 4\r\nconnection: close\r\n"),
    ];
    let mut client = raw(cluster.proxy.ports.clients, "").await;
    client
        .write_all(requests.concat().as_bytes())
        .await
        .unwrap();
    let text = until_closed(client).await;
    let answers = Vec::from_iter(text.split(OK).skip(1));
    assert_eq!(answers.len(), requests.len(), "{text}");
    for (id, answer) in answers.iter().enumerate() {
        assert!(
            answer.contains(&format!("x-request-id: {id}\r\n")),
            "{text}"
        );
    }
    assert_eq!(text.matches("data: [DONE]").count(), 2);
    assert_eq!(text.matches("100 Continue").count(), 1);
}

#[tokio::test]
async fn an_answer_that_is_still_being_written_is_not_cut_by_the_next_request() {
    let cluster = pair(Mode::NixlPull, "--health-check-timeout-secs 60").await;
    cluster.decode[0].fail_once(Fault::Flood);
    let socket = TcpSocket::new_v4().unwrap();
    socket.set_recv_buffer_size(16 << 10).unwrap();
    let mut client = socket.connect(cluster.proxy.ports.clients).await.unwrap();
    let requests = long_request(false, "") + &long_request(false, "connection: close\r\n");
    let ((mut from, mut to), mut text) = (client.split(), String::new());
    let (sent, read) = tokio::join!(
        to.write_all(requests.as_bytes()),
        from.read_to_string(&mut text)
    );
    assert!(sent.is_ok() && read.is_ok());
    let [_, first, _] = text.split(OK).collect::<Vec<_>>()[..] else {
        panic!("there are not two answers");
    };
    let (head, body) = first.split_once("\r\n\r\n").unwrap();
    assert!(
        head.contains(&format!("content-length: {}\r\n", body.len())),
        "{head}"
    );
}

#[tokio::test]
async fn a_body_that_is_refused_unread_is_not_taken_for_the_next_request() {
    let cluster = pair(Mode::Read, "--max-payload-size 40000").await;
    let body = "GET /health HTTP/1.1\r\n\r\n".repeat(2000);
    for (line, status) in [("POST /absent", 404), (COMPLETIONS, 413)] {
        let request = format!(
            "{line} HTTP/1.1\r\ncontent-length: {}\r\n\r\n{body}",
            body.len()
        );
        let text = until_closed(raw(cluster.proxy.ports.clients, request).await).await;
        assert!(text.starts_with(&format!("HTTP/1.1 {status}")), "{text}");
        assert_eq!(text.matches("HTTP/1.1 ").count(), 1, "{text}");
    }
}

#[tokio::test]
async fn a_body_that_is_cut_short_or_stalls_gets_its_error() {
    let cluster = pair(Mode::Read, "--client-timeout-secs 1").await;
    let request = long_request(true, "");
    for sent in [100, 100_000] {
        for (closes, status) in [(true, 400), (false, 408)] {
            let mut client = raw(cluster.proxy.ports.clients, &request[..sent]).await;
            if closes {
                client.shutdown().await.unwrap();
            }
            let text = until_closed(client).await;
            assert!(
                text.starts_with(&format!("HTTP/1.1 {status}")),
                "{sent}: {text}"
            );
        }
    }
    assert_eq!(leg_count(&cluster.prefill), 0);
    cluster.until_settled().await;
}

#[tokio::test]
async fn a_client_that_leaves_while_it_waits_is_noticed() {
    let cluster = cluster(Mode::Read, &["--prefill-ms 600000"], &[""], "").await;
    let client = raw(cluster.proxy.ports.clients, long_request(true, "")).await;
    until_blocks_held(&cluster.prefill[0]).await;
    drop(client);
    cluster.until_settled().await;
    assert_eq!(
        cluster
            .proxy
            .metric("pdproxy_requests_total outcome=aborted")
            .await,
        1.0
    );
}
