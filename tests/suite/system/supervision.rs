//! What a panic does to the process. Tokio panics when the kernel refuses it a helper thread, so
//! these tests cause real panics by limiting the proxy's threads.

use std::process::Command;

use crate::support::*;

const NO_THREAD: &str = "OS can't spawn worker thread";

/// The limit does not bind root, so root runs the command as another user.
fn unprivileged(program: impl AsRef<std::ffi::OsStr>) -> Command {
    let mut command = match rustix::process::geteuid().is_root() {
        true => command("setpriv --reuid=65534 --regid=65534 --clear-groups"),
        false => command("env"),
    };
    command.arg(program);
    command
}

/// Nothing here scrapes the proxy, because a scrape would leave a helper thread behind.
async fn proxy_that_cannot_start_threads(binary: &Nobody) -> Proxy {
    let mut command = unprivileged(binary.path());
    command.args(["--ebpf", "off", "--shards", "1"]);
    let proxy = Proxy::spawn(command, Ports::free(), "");
    proxy.process.logs("serves on").await;
    let mut prlimit = unprivileged("prlimit");
    prlimit.args(["--nproc=0", &format!("--pid={}", proxy.process.id())]);
    run(prlimit, "").await;
    proxy
}

#[tokio::test]
async fn a_prober_that_panics_is_named_and_ends_the_process() {
    if !has_programs(&["setpriv", "prlimit"]) {
        return;
    }
    let (binary, sim) = (
        Nobody::new(),
        Sim::start(worker(Role::Decode, Mode::Read, "")).unwrap(),
    );
    let mut proxy = proxy_that_cannot_start_threads(&binary).await;

    // Looking up a name takes a helper thread.
    let (mut heartbeat, name) = (
        sim.config.registration(),
        format!("localhost:{}", sim.config.port),
    );
    heartbeat["http_address"] = json!(name);
    let _connection = register(&proxy, &heartbeat).await;
    assert_eq!(proxy.process.exit().await.code(), Some(1));
    let log = proxy.process.log();
    let expected = format!("exiting because the prober of {name} panicked: {NO_THREAD}");
    assert!(log.contains(&expected), "{log}");
}

#[tokio::test]
async fn a_panic_while_serving_one_connection_ends_only_that_connection() {
    if !has_programs(&["setpriv", "prlimit"]) {
        return;
    }
    let binary = Nobody::new();
    let mut proxy = proxy_that_cannot_start_threads(&binary).await;

    // Rendering a scrape takes a helper thread, and so does scanning a huge body.
    let body = json!({"prompt": "a".repeat(3 << 20)}).to_string();
    let completion = format!(
        "{COMPLETIONS} HTTP/1.1\r\nconnection: close\r\ncontent-length: {}\r\n\r\n{body}",
        body.len()
    );
    for (panics, address, request) in [
        (1, proxy.ports.metrics, "GET /metrics HTTP/1.1\r\n\r\n"),
        (2, proxy.ports.clients, &completion),
    ] {
        until_closed(raw(address, request).await).await;
        eventually("a task has panicked", async || {
            proxy.process.log().matches(NO_THREAD).count() >= panics
        })
        .await;
        assert_eq!(proxy.get("/liveness").await.status, 200);
    }
    proxy.process.signal(Signal::TERM);
    assert_eq!(proxy.process.exit().await.code(), Some(0));
}
