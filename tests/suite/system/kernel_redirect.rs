//! Answers that the kernel passes from socket to socket.

use std::{net::SocketAddr, time::Duration};

use tokio::{
    net::{TcpListener, TcpStream},
    sync::mpsc,
    time::timeout,
};

use super::kernel::until_bytes_agree;
use crate::support::*;

const REDIRECTED: &str = "pdproxy_ebpf_worker_redirected_bytes_total";
const HEAD: &str = "HTTP/1.1 200 OK\r\ncontent-type: application/octet-stream\r\n";
const CHUNKED: &str = "transfer-encoding: chunked\r\n\r\n";

/// Like [`redirect_flags`]. Debian's Linux 6.1 garbles redirected bytes, so there the proxy may refuse to begin.
async fn unless_refused() -> Option<String> {
    let flags = redirect_flags().await?;
    let trial = proxy(&format!("{flags} --ebpf auto")).await;
    if trial.metric("pdproxy_ebpf_attached program=sk_msg").await == 1.0 {
        return Some(flags);
    }
    trial
        .process
        .logs("this kernel garbles redirected bytes")
        .await;
    assert!(run(command("uname -r"), "").await.starts_with("6.1."));
    None
}

/// A proxy whose one worker is played by the test.
struct Played {
    proxy: Proxy,
    legs: mpsc::UnboundedReceiver<TcpStream>,
    answered: mpsc::UnboundedSender<TcpStream>,
    address: SocketAddr,
}

impl Played {
    async fn start(flags: &str) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let address = listener.local_addr().unwrap();
        let ((found, legs), (answered, mut idle)) =
            (mpsc::unbounded_channel(), mpsc::unbounded_channel());
        tokio::spawn(async move {
            loop {
                let socket = tokio::select! {
                    accepted = listener.accept() => accepted.unwrap().0,
                    Some(socket) = idle.recv() => socket,
                };
                tokio::spawn(answer_probes(socket, found.clone()));
            }
        });
        let proxy = proxy(&format!(
            "{flags} --worker-urls http://{address} --pass-route /play"
        ))
        .await;
        proxy.until_all_healthy().await;
        Self {
            proxy,
            legs,
            answered,
            address,
        }
    }

    /// Returns the client's socket, and the worker's with the request unread.
    async fn ask(&mut self) -> (TcpStream, TcpStream) {
        let request = "POST /play HTTP/1.0\r\ncontent-length: 2\r\n\r\n{}";
        let client = raw(self.proxy.ports.clients, request).await;
        (
            client,
            timeout(PATIENCE, self.legs.recv()).await.unwrap().unwrap(),
        )
    }

    async fn redirected(&self) -> usize {
        self.proxy.metric(REDIRECTED).await as usize
    }
}

async fn answer_probes(
    mut socket: TcpStream,
    found: mpsc::UnboundedSender<TcpStream>,
) -> std::io::Result<()> {
    let mut request = [0; 4096];
    socket.set_nodelay(true)?;
    while socket.peek(&mut request).await? > 0 {
        if request.starts_with(b"POST /play") {
            let _ = found.send(socket);
            break;
        }
        let _ = socket.read(&mut request).await?;
        let status = if request.starts_with(b"GET /health") {
            200
        } else {
            404
        };
        socket
            .write_all(format!("HTTP/1.1 {status} \r\ncontent-length: 0\r\n\r\n").as_bytes())
            .await?;
    }
    Ok(())
}

async fn read_request(worker: &mut TcpStream) {
    let mut request = Vec::new();
    while !request.ends_with(b"{}") {
        assert!(worker.read_buf(&mut request).await.unwrap() > 0);
    }
}

fn chunk(text: &str) -> String {
    format!("{:x}\r\n{text}\r\n", text.len())
}

async fn body_of(client: TcpStream) -> String {
    until_closed(client)
        .await
        .split_once("\r\n\r\n")
        .unwrap()
        .1
        .to_owned()
}

#[tokio::test]
async fn answers_are_redirected_and_counted_over_ipv4_and_ipv6() {
    let Some(flags) = unless_refused().await else {
        return;
    };
    let decode = ["--step-ms 1", "--host ::1", "--host 127.0.0.2"];
    let cluster = cluster(Mode::Read, &[""], &decode, &flags).await;
    assert_eq!(
        cluster
            .proxy
            .metric("pdproxy_ebpf_attached program=sk_msg")
            .await,
        1.0
    );
    for api in Api::ALL {
        for stream in [true, false] {
            cluster.assert_serves(api, stream).await;
        }
    }
    for sim in cluster.workers() {
        until_bytes_agree(&cluster.proxy, sim).await;
        eventually("all of the worker's bytes were redirected", async || {
            let series = format!("{REDIRECTED} worker={}", sim.config.address());
            cluster.proxy.metric(&series).await as u64 == sim.observed().bytes_sent.get()
        })
        .await;
    }
}

#[tokio::test]
async fn a_client_that_does_not_read_holds_its_worker_back_and_then_gets_every_byte_in_order() {
    let Some(flags) = unless_refused().await else {
        return;
    };
    let mut played = Played::start(&flags).await;
    let (client, mut worker) = played.ask().await;
    read_request(&mut worker).await;
    let (mut sent, mut unsent) = (String::new(), Vec::from([HEAD, CHUNKED].concat()));
    while let Ok(written) = timeout(Duration::from_secs(1), worker.write(&unsent)).await {
        unsent.drain(..written.unwrap());
        if unsent.is_empty() {
            let text = format!("{:4000}", sent.len());
            (unsent, sent) = (chunk(&text).into(), sent + &text);
        }
        assert!(sent.len() < 128 << 20, "nothing holds the worker back");
    }
    // The write that no longer fits into the budget goes by TCP as a whole.
    assert!(((256 << 10) - 4008..sent.len()).contains(&played.redirected().await));
    unsent.extend(chunk("").bytes());
    let (body, written) = tokio::join!(body_of(client), worker.write_all(&unsent));
    assert!(written.is_ok() && body == sent);
}

#[tokio::test]
async fn an_answer_that_changes_to_tcp_just_before_its_end_is_whole_and_the_next_is_redirected_again()
 {
    let Some(flags) = unless_refused().await else {
        return;
    };
    let mut played = Played::start(&format!("{flags} --shards 1")).await;
    let mut ports = Vec::new();
    for _ in 0..3 {
        let (before, (client, mut worker)) = (played.redirected().await, played.ask().await);
        read_request(&mut worker).await;
        // Stopped, the proxy finds the bytes of both paths waiting, with one event for them all.
        played.proxy.process.pause().await;
        worker
            .write_all([HEAD, CHUNKED].concat().as_bytes())
            .await
            .unwrap();
        let texts = Vec::from_iter((0..270).map(|number| format!("{number:1000}")));
        for text in texts.iter().chain([&String::new()]) {
            timeout(PATIENCE, worker.write_all(chunk(text).as_bytes()))
                .await
                .unwrap()
                .unwrap();
        }
        played.proxy.process.signal(Signal::CONT);
        assert!(body_of(client).await == texts.concat());
        assert!((255_000..270_000).contains(&(played.redirected().await - before)));
        ports.push(worker.peer_addr().unwrap().port());
        played.answered.send(worker).unwrap();
    }
    assert!(ports[0] == ports[1] || ports[1] == ports[2], "{ports:?}");
}

#[tokio::test]
async fn what_a_worker_wrote_before_it_half_closed_or_reset_the_connection_arrives() {
    let Some(flags) = unless_refused().await else {
        return;
    };
    let mut played = Played::start(&flags).await;
    for resets in [false, true] {
        let (before, (client, mut worker)) = (played.redirected().await, played.ask().await);
        played.proxy.process.pause().await;
        let length = if resets { "content-length: 10\r\n" } else { "" };
        let answer = format!("{HEAD}{length}\r\nlast words");
        worker.write_all(answer.as_bytes()).await.unwrap();
        // Closing with the request unread resets the connection.
        match resets {
            true => drop(worker),
            false => worker.shutdown().await.unwrap(),
        }
        played.proxy.process.signal(Signal::CONT);
        assert_eq!(body_of(client).await, "last words");
        assert!(played.redirected().await >= before + answer.len());
    }
}

#[tokio::test]
async fn a_crash_of_the_proxy_ends_its_legs_and_other_connections_to_the_worker_are_never_touched()
{
    let Some(flags) = unless_refused().await else {
        return;
    };
    let mut played = Played::start(&flags).await;
    let mut stranger = raw(played.address, "POST /play").await;
    let mut to_stranger = played.legs.recv().await.unwrap();
    let (_client, mut worker) = played.ask().await;
    let mut serve_stranger = async || {
        to_stranger.write_all(&[7; 100_000]).await.unwrap();
        stranger.read_exact(&mut [0; 100_000]).await.unwrap();
    };
    serve_stranger().await;
    assert!(played.redirected().await < 100_000);

    worker
        .write_all([HEAD, CHUNKED].concat().as_bytes())
        .await
        .unwrap();
    played.proxy.process.signal(Signal::KILL);
    let token = chunk("token");
    let writes = async { while worker.write_all(token.as_bytes()).await.is_ok() {} };
    timeout(PATIENCE, writes)
        .await
        .expect("the worker learns of the crash");
    serve_stranger().await;
}

#[tokio::test]
async fn a_directory_that_cannot_be_used_is_refused_with_the_cause() {
    for (flags, cause) in [
        (
            "--ebpf auto --ebpf-redirect-cgroup /absent",
            "/absent cannot be opened",
        ),
        (
            "--ebpf auto --ebpf-redirect-cgroup /proc",
            "/proc is no cgroup v2 directory",
        ),
        (
            "--ebpf-redirect-cgroup /proc",
            "cannot work with --ebpf off",
        ),
    ] {
        let mut proxy = Proxy::spawn(binary(), Ports::free(), flags);
        assert!(!proxy.process.exit().await.success());
        assert!(
            proxy.process.log().contains(cause),
            "{}",
            proxy.process.log()
        );
    }
}

#[tokio::test]
async fn a_cgroup_that_does_not_hold_the_proxy_is_named_as_the_cause_and_it_serves_by_tcp() {
    let (Some(own), Some(other)) = (privileged(), privileged()) else {
        return;
    };
    let flags = format!("--ebpf-redirect-cgroup {}", other.path().display());
    let layout = Layout::new(Mode::Read, &[""], &[""]);
    let cluster = Cluster::launch(own.command(BINARY), layout, &flags)
        .await
        .ready()
        .await;
    cluster
        .proxy
        .process
        .logs("sk_msg: the proxy is not in that cgroup")
        .await;
    cluster.assert_serves(Api::Chat, true).await;
    assert_eq!(cluster.proxy.metrics().await.find(REDIRECTED), None);
}
