//! Clients that speak HTTP/2. `access.rs` has it over TLS.

use bytes::Bytes;
use futures_util::future::join_all;
use h2::{
    Reason, RecvStream, SendStream,
    client::{ResponseFuture, SendRequest},
};
use hyper::Request;
use tokio::{task::JoinHandle, time::timeout};

use crate::{cluster::takeover::successor, support::*};

struct Http2 {
    sender: SendRequest<Bytes>,
    /// It ends when the connection does.
    connection: JoinHandle<Result<(), h2::Error>>,
}

impl Http2 {
    /// A stream that is not read blocks only itself, because the connection's window is far larger.
    async fn connect(proxy: &Proxy) -> Self {
        let mut builder = h2::client::Builder::new();
        builder.initial_connection_window_size(1 << 30);
        let (sender, connection) = builder
            .handshake(raw(proxy.ports.clients, "").await)
            .await
            .unwrap();
        let connection = tokio::spawn(connection);
        Self { sender, connection }
    }

    async fn begin(
        &self,
        line: &str,
        body: String,
    ) -> Result<(ResponseFuture, SendStream<Bytes>), h2::Error> {
        let (method, path) = line.split_once(' ').unwrap();
        let head = Request::builder()
            .method(method)
            .uri(format!("http://proxy{path}"));
        let mut sender = self.sender.clone().ready().await?;
        let (response, mut upload) = sender.send_request(head.body(()).unwrap(), false)?;
        upload.send_data(body.into(), true)?;
        Ok((response, upload))
    }

    async fn send(&self, line: &str, body: String) -> Result<(u16, RecvStream), h2::Error> {
        let response = timeout(PATIENCE, self.begin(line, body).await?.0)
            .await
            .unwrap()?;
        Ok((response.status().as_u16(), response.into_body()))
    }

    async fn complete(&self, tokens: u64) -> RecvStream {
        let body = request_body(Api::Completions, "hello", tokens, true);
        self.send(COMPLETIONS, body.to_string()).await.unwrap().1
    }
}

async fn read(mut body: RecvStream) -> Result<String, h2::Error> {
    let mut bytes = Vec::new();
    while let Some(data) = timeout(PATIENCE, body.data()).await.unwrap().transpose()? {
        body.flow_control().release_capacity(data.len())?;
        bytes.extend(data);
    }
    Ok(String::from_utf8(bytes).unwrap())
}

async fn assert_whole(stream: RecvStream, tokens: u64) {
    let body = request_body(Api::Completions, "hello", tokens, true);
    let generated = Generated::parse(&read(stream).await.unwrap(), true);
    assert_eq!(
        (generated.text, generated.ending),
        (
            expected_text(Api::Completions, &body, tokens),
            Ending::Finished
        )
    );
}

#[tokio::test]
async fn one_connection_carries_every_api_at_once() {
    let cluster = pair(Mode::Write, "").await;
    let client = Http2::connect(&cluster.proxy).await;
    let ask = async |api: Api, stream| {
        let body = request_body(api, &"long ".repeat(50_000), 600, stream);
        let (_, answer) = client
            .send(&format!("POST {}", api.path()), body.to_string())
            .await
            .unwrap();
        let generated = Generated::parse(&read(answer).await.unwrap(), stream);
        assert_eq!(generated.text, expected_text(api, &body, 600), "{api:?}");
    };
    join_all(
        Api::ALL
            .into_iter()
            .flat_map(|api| [ask(api, true), ask(api, false)]),
    )
    .await;
    assert_eq!(client.sender.current_max_send_streams(), 256);
    assert_eq!(
        last_leg(&cluster.decode[0]).header("host"),
        Some(&*cluster.decode[0].config.address().to_string())
    );

    for (line, status, is_empty) in [
        ("GET /health", 200, false),
        ("HEAD /health", 200, true),
        ("POST /nowhere", 404, false),
        (COMPLETIONS, 400, false),
    ] {
        let (given, body) = client.send(line, String::new()).await.unwrap();
        assert_eq!(
            (given, read(body).await.unwrap().is_empty()),
            (status, is_empty),
            "{line}"
        );
    }
}

#[tokio::test]
async fn a_reset_frees_what_a_closed_connection_would_and_spares_the_other_streams() {
    for mode in MODES {
        let cluster = cluster(mode, &["--prefill-ms 200"], &["--step-ms 5"], "").await;
        let client = Http2::connect(&cluster.proxy).await;
        let (other, running) = (client.complete(200).await, client.complete(1_000_000).await);
        let body = request_body(Api::Completions, "a", 1_000_000, true).to_string();
        let (_response, mut in_prefill) = client.begin(COMPLETIONS, body).await.unwrap();
        until_legs(&cluster.prefill[0], 3).await;
        in_prefill.send_reset(Reason::CANCEL);
        drop(running);
        assert_whole(other, 200).await;
        cluster.until_settled().await;
        assert_eq!(
            cluster
                .proxy
                .metric("pdproxy_requests_total outcome=aborted")
                .await,
            2.0
        );

        let _open = client.complete(1_000_000).await;
        client.connection.abort();
        cluster.until_settled().await;
    }
}

#[tokio::test]
async fn a_stream_that_is_not_read_is_reset_and_a_silent_connection_is_closed() {
    let cluster = pair(Mode::Read, "--client-timeout-secs 1").await;
    let (client, silent) = (
        Http2::connect(&cluster.proxy).await,
        Http2::connect(&cluster.proxy).await,
    );
    let unread = client.complete(1_000_000).await;
    cluster
        .proxy
        .until_metric("pdproxy_requests_total outcome=aborted", 1.0)
        .await;
    assert!(read(unread).await.unwrap_err().is_reset());
    assert_whole(client.complete(5).await, 5).await;
    let _ = timeout(PATIENCE, silent.connection)
        .await
        .expect("it is closed");
    cluster.until_settled().await;
}

#[tokio::test]
async fn a_flood_of_resets_loses_its_connection() {
    const PREFACE: &[u8] = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n\0\0\0\x04\0\0\0\0\0";
    const ENHANCE_YOUR_CALM: &str = "\0\0\0\x0btoo_many_resets";
    let cluster = pair(Mode::Read, "").await;
    let mut frames = PREFACE.to_vec();
    for stream in (1_u32..2000).step_by(2).map(u32::to_be_bytes) {
        // The headers of `GET /`, and a reset.
        frames.extend([b"\0\0\x03\x01\x05", &stream[..], b"\x82\x86\x84"].concat());
        frames.extend([b"\0\0\x04\x03\0", &stream[..], b"\0\0\0\x08"].concat());
    }
    let answer = until_closed(raw(cluster.proxy.ports.clients, frames).await).await;
    assert!(answer.contains(ENHANCE_YOUR_CALM), "{answer:?}");
    cluster.assert_serves(Api::Chat, true).await;
}

#[tokio::test]
async fn a_takeover_or_sigterm_sends_goaway_and_open_streams_finish() {
    for is_takeover in [true, false] {
        let mut cluster = cluster(Mode::Write, &[""], &["--step-ms 5"], "").await;
        let client = Http2::connect(&cluster.proxy).await;
        // This is more than the stream's window, so it cannot end before it is read.
        let stream = client.complete(1000).await;
        let _next = match is_takeover {
            true => Some(successor(binary(), cluster.proxy.ports, "").await),
            false => None,
        };
        if !is_takeover {
            cluster.proxy.process.signal(Signal::TERM);
        }
        eventually("the client is told to go away", async || {
            let refusal = client.send("GET /liveness", String::new()).await.err();
            refusal
                .is_some_and(|error| error.is_go_away() && error.reason() == Some(Reason::NO_ERROR))
        })
        .await;
        assert_whole(stream, 1000).await;
        assert!(cluster.proxy.process.exit().await.success());
    }
}

#[tokio::test]
async fn it_can_be_turned_off() {
    let cluster = pair(Mode::Read, "--disable-http2").await;
    let client = Http2::connect(&cluster.proxy).await;
    assert!(client.send("GET /health", String::new()).await.is_err());
    cluster.assert_serves(Api::Chat, true).await;
}
