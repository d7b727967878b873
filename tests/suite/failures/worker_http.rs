//! Workers whose HTTP is unusual or wrong. Each test writes the worker's bytes itself.

use tokio::{
    net::{TcpListener, TcpStream},
    sync::mpsc,
    time::timeout,
};

use crate::support::*;

const STREAM: &str = "HTTP/1.1 200 OK\r\ncontent-type: text/event-stream\r\n\
                      transfer-encoding: chunked\r\n\r\n";

/// Answers probes by itself, and hands over each connection on which the head of a POST has come.
struct RawWorker(mpsc::Receiver<TcpStream>);

impl RawWorker {
    async fn behind_a_proxy() -> (Self, Proxy) {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let flags = format!("--worker-urls {}", listener.local_addr().unwrap());
        let (legs, received) = mpsc::channel(4);
        tokio::spawn(async move {
            while let Ok((stream, _)) = listener.accept().await {
                tokio::spawn(answer_probes(stream, legs.clone()));
            }
        });
        let mut one_shard = binary();
        one_shard.args(["--shards", "1"]);
        let proxy = Proxy::spawn(one_shard, Ports::free(), &flags);
        let proxy = proxy.started().await;
        proxy.until_all_healthy().await;
        (Self(received), proxy)
    }

    /// Answers the next leg on a new connection, without reading its body.
    async fn answer(&mut self, bytes: &str) -> TcpStream {
        let mut leg = timeout(PATIENCE, self.0.recv()).await.unwrap().unwrap();
        leg.write_all(bytes.as_bytes()).await.unwrap();
        leg
    }
}

async fn answer_probes(
    mut stream: TcpStream,
    legs: mpsc::Sender<TcpStream>,
) -> std::io::Result<()> {
    loop {
        let mut head = Vec::new();
        while !head.ends_with(b"\r\n\r\n") {
            head.push(stream.read_u8().await?);
        }
        if head.starts_with(b"POST") {
            let _ = legs.send(stream).await;
            return Ok(());
        }
        stream.write_all(sized("200 OK", "").as_bytes()).await?;
    }
}

fn sized(status: &str, body: &str) -> String {
    let length = body.len();
    format!("HTTP/1.1 {status}\r\ncontent-length: {length}\r\n\r\n{body}")
}

fn chunk(text: &str) -> String {
    format!("{:x}\r\n{text}\r\n", text.len())
}

fn event(text: &str) -> String {
    format!("data: {}\n\n", json!({"choices": [{"text": text}]}))
}

async fn complete(proxy: &Proxy, prompt: &str, stream: bool) -> Reply {
    let body = request_body(Api::Completions, prompt, 4, stream);
    proxy.post("/v1/completions", &body).await
}

#[tokio::test]
async fn a_refusal_of_a_body_that_was_never_read_reaches_the_client() {
    let (mut worker, proxy) = RawWorker::behind_a_proxy().await;
    let prompt = "a".repeat(16 << 20);
    for closes in [true, false] {
        let refusal = sized("413 Too Long", "no");
        let refuse = async { Some(worker.answer(&refusal).await).filter(|_| !closes) };
        let (reply, leg) = tokio::join!(complete(&proxy, &prompt, false), refuse);
        assert_eq!((reply.status, &*reply.text().await), (413, "no"));
        // Another leg on this connection would be read as the rest of the body.
        if let Some(leg) = leg {
            assert!(until_closed(leg).await.len() < prompt.len());
        }
    }
}

#[tokio::test]
async fn bytes_after_an_answer_reach_no_other_client() {
    let (mut worker, proxy) = RawWorker::behind_a_proxy().await;
    let mut open = Vec::new();
    for own in ["first", "second"] {
        let bytes = sized("200 OK", own) + &sized("200 OK", "extra");
        let (reply, leg) = tokio::join!(complete(&proxy, "hello", false), worker.answer(&bytes));
        assert_eq!(reply.text().await, own);
        open.push(leg);
    }
}

#[tokio::test]
async fn an_answer_may_follow_an_interim_one_and_end_with_its_connection() {
    let (mut worker, proxy) = RawWorker::behind_a_proxy().await;
    let answer = async {
        let bytes = "HTTP/1.1 100 Continue\r\n\r\nHTTP/1.0 200 OK\r\n\r\nall of it";
        let mut leg = worker.answer(bytes).await;
        leg.shutdown().await.unwrap();
        leg
    };
    let (reply, _leg) = tokio::join!(complete(&proxy, "hello", false), answer);
    assert_eq!((reply.status, &*reply.text().await), (200, "all of it"));
}

#[tokio::test]
async fn a_bad_chunk_ends_the_stream_with_an_error_after_the_events_before_it() {
    let (mut worker, proxy) = RawWorker::behind_a_proxy().await;
    let bytes = [STREAM, &chunk(&event("a")), &chunk(&event("b")), "zz\r\n"].concat();
    let (reply, _leg) = tokio::join!(complete(&proxy, "hello", true), worker.answer(&bytes));
    let text = reply.text().await;
    let error = text.strip_prefix(&(event("a") + &event("b"))).unwrap();
    assert!(error.contains("something that is not HTTP"), "{text}");
    proxy.process.logs("a chunk is malformed").await;
}

#[tokio::test]
async fn streams_that_stop_in_mid_chunk_keep_their_own_bytes() {
    let (mut worker, proxy) = RawWorker::behind_a_proxy().await;
    let mut streams = Vec::new();
    for name in ["a", "b", "c"] {
        let events = event(name) + &event(&name.repeat(100)) + "data: [DONE]\n\n";
        let mut start = [STREAM, &chunk(&events), &chunk("")].concat();
        let rest = start.split_off(start.len() - 80);
        let (reply, leg) = tokio::join!(complete(&proxy, "hello", true), worker.answer(&start));
        streams.push((reply, leg, rest, events));
    }
    for (reply, mut leg, rest, events) in streams {
        leg.write_all(rest.as_bytes()).await.unwrap();
        assert_eq!(reply.text().await, events);
    }
}
