//! The proxy when it is paused, starved of descriptors or memory, or cannot write its log.

use std::{
    io::Write,
    os::{fd::OwnedFd, unix::net::UnixStream},
    time::{Duration, Instant},
};

use futures_util::future::join_all;
use rustix::process::{Pid, Resource, Rlimit, kill_process, prlimit};
use tokio::{net::TcpSocket, time::sleep};

use crate::support::*;

const MIB: u64 = 1 << 20;

#[tokio::test]
async fn a_pause_of_the_proxy_expires_no_worker_and_forgets_no_drain() {
    let cluster = cluster(Mode::Write, &[""], &["", ""], "").await;
    drain_by_api(&cluster.proxy, &cluster.decode[1]).await;
    for sim in cluster.workers() {
        sim.fail(Fault::NoHeartbeat).await;
    }
    cluster.proxy.process.pause().await;
    // The pause is the fault. It is longer than a worker lasts without a heartbeat.
    sleep(Duration::from_secs(12)).await;
    cluster.proxy.process.signal(Signal::CONT);
    let probes = cluster.prefill[0].observed().health_checks.get();
    cluster.workers().for_each(Sim::heal);
    eventually("it probes again", async || {
        cluster.prefill[0].observed().health_checks.get() > probes + 1
    })
    .await;
    cluster.assert_serves(Api::Chat, true).await;
    assert_eq!(
        entry_of(&cluster.proxy, &cluster.decode[1]).await["state"],
        "drained"
    );
    assert!(!cluster.proxy.process.log().contains("expired"));
}

#[tokio::test]
async fn sigterm_ends_a_process_whose_output_nobody_reads() {
    let (_unread, mut output) = UnixStream::pair().unwrap();
    output.set_nonblocking(true).unwrap();
    while output.write(&[0; 4096]).is_ok() {}
    output.set_nonblocking(false).unwrap();
    let (ports, mut command) = (Ports::free(), binary());
    command
        .args(ports.flags())
        .stdout(OwnedFd::from(output.try_clone().unwrap()))
        .stderr(OwnedFd::from(output));
    let mut child = command.spawn().unwrap();
    eventually("it serves", async || {
        Client::connect(ports.clients).await.is_ok()
    })
    .await;
    kill_process(Pid::from_child(&child), Signal::TERM).unwrap();
    let give_up = Instant::now() + PATIENCE;
    while child.try_wait().unwrap().is_none() && Instant::now() < give_up {
        sleep(Duration::from_millis(10)).await;
    }
    let _ = child.kill();
    assert!(child.wait().unwrap().success());
}

/// Has the proxy hold this many bodies at once, and then serve them.
async fn burst(proxy: &Proxy, size: u64, at_once: u64) {
    let start = format!(
        r#"{{"prompt": "a", "padding": "{}""#,
        "a".repeat(size as usize)
    );
    let length = start.len() + 1;
    let request = format!(
        "{COMPLETIONS} HTTP/1.1\r\nconnection: close\r\ncontent-length: {length}\r\n\r\n{start}"
    );
    let clients = join_all((0..at_once).map(|_| raw(proxy.ports.clients, &request))).await;
    let held = start.len() as u64 * at_once;
    proxy
        .until_metric("pdproxy_buffered_bytes", held as f64)
        .await;
    join_all(clients.into_iter().map(async |mut client| {
        client.write_all(b"}").await.unwrap();
        let response = until_closed(client).await;
        assert!(response.contains("a simulated fault"), "{response}");
    }))
    .await;
    proxy.until_metric("pdproxy_buffered_bytes", 0.0).await;
}

#[tokio::test]
async fn the_budget_for_bodies_bounds_resident_memory_which_falls_after_a_burst() {
    let cluster = Cluster::launch(
        binary(),
        Layout::new(Mode::NixlPull, &["--fault 4xx"], &[""]).without_records(),
        "--shards 8 --max-buffered-bytes 64Mi",
    )
    .await
    .ready()
    .await;
    let process = &cluster.proxy.process;
    let idle = process.memory("VmRSS");
    for (size, at_once) in [(20 * MIB, 3), (12 * MIB, 5), (MIB / 2, 100)] {
        for _ in 0..4 {
            burst(&cluster.proxy, size, at_once).await;
        }
        if size > MIB {
            let peak = process.memory("VmHWM") - idle;
            assert!((40 * MIB..100 * MIB).contains(&peak), "{} MiB", peak / MIB);
        }
    }
    eventually("the memory is given back", async || {
        process.memory("VmRSS") < idle + 24 * MIB
    })
    .await;
}

#[tokio::test]
async fn an_upload_waits_for_the_memory_of_bodies_that_are_still_being_freed() {
    let proxy = proxy("--worker-urls --shards 1 --max-buffered-bytes 50Mi").await;
    // The helper that frees one body then falls behind the shard that reads the next.
    proxy.process.confine_to_one_core();
    let idle = proxy.process.memory("VmRSS");
    let not_json = bytes::Bytes::from(vec![b'x'; 48 * MIB as usize]);
    for _ in 0..8 {
        let reply = proxy.send(COMPLETIONS, &[], not_json.clone()).await;
        assert_eq!(reply.status, 400);
    }
    let peak = proxy.process.memory("VmHWM") - idle;
    assert!((40 * MIB..64 * MIB).contains(&peak), "{} MiB", peak / MIB);
}

#[tokio::test]
async fn blocks_are_freed_although_the_proxy_has_run_out_of_descriptors() {
    let cluster = cluster(Mode::Read, &["--prefill-ms 1000"], &[""], "").await;
    // With an idle connection to decode at hand, a shard makes no others while prefill runs.
    cluster.assert_serves(Api::Completions, true).await;
    let (process, mut clients) = (&cluster.proxy.process, Vec::new());
    for _ in 0..30 {
        clients.push(begin(&cluster.proxy, 5, true).await);
    }
    until_legs(&cluster.prefill[0], 31).await;
    // No descriptor is left for a decode leg, or for the clean-up that follows its failure.
    let open = std::fs::read_dir(format!("/proc/{}/fd", process.id())).unwrap();
    let open: Vec<u64> = open
        .map(|entry| {
            entry
                .unwrap()
                .file_name()
                .to_str()
                .unwrap()
                .parse()
                .unwrap()
        })
        .collect();
    let lowest_free = (0..).find(|number| !open.contains(number));
    let limit = Rlimit {
        current: lowest_free,
        maximum: lowest_free,
    };
    prlimit(Pid::from_raw(process.id() as i32), Resource::Nofile, limit).unwrap();

    let prefill = cluster.prefill[0].observed();
    process.logs("out of sockets").await;
    eventually("prefill holds nothing", async || {
        prefill.blocks_used.get() == 0
    })
    .await;
    assert_eq!(prefill.expired_holds.get(), 0);
}

#[tokio::test]
async fn a_client_that_reads_slowly_but_steadily_is_kept() {
    let cluster = pair(Mode::Write, "--client-timeout-secs 2").await;
    let socket = TcpSocket::new_v4().unwrap();
    socket.set_recv_buffer_size(16 << 10).unwrap();
    let mut client = socket.connect(cluster.proxy.ports.clients).await.unwrap();
    let body = request_body(Api::Completions, "a", 1_000_000, true).to_string();
    let request = format!(
        "{COMPLETIONS} HTTP/1.1\r\ncontent-length: {}\r\n\r\n{body}",
        body.len()
    );
    client.write_all(request.as_bytes()).await.unwrap();
    // The pace is the case under test: 100 KB a second, for three times the timeout.
    for _ in 0..120 {
        client.read_exact(&mut [0; 5000]).await.unwrap();
        sleep(Duration::from_millis(50)).await;
    }
    assert_eq!(cluster.decode[0].observed().running.get(), 1);
}
