//! Bounds the allocations of a request and of a token.

use std::{
    io::{self, Read, Write},
    net::{TcpListener, TcpStream},
    sync::Arc,
    thread,
};

use pdproxy_testkit::{
    harness::worker,
    sim::{self, Mode, Sim},
};

use super::{Credentials, Server, connection::serve, shard::Shard};
use crate::{config::Config, fleet::Fleet, role::Role, runtime, telemetry::SharedMetrics};

/// Counts the allocations of a shard that serves streams of two legs, one after another on one
/// connection. Their tokens come one by one.
fn allocations(requests: usize, tokens: usize) -> u64 {
    let flags = "--vllm-pd-disaggregation --kv-connector nixl";
    let config = Arc::new(Config::for_plain_workers(flags));
    let fleet = Arc::new(Fleet::new(config.clone(), None));
    let roles = [
        (Role::Prefill, sim::Role::Prefill),
        (Role::Decode, sim::Role::Decode),
    ];
    let _workers = roles.map(|(role, simulated)| {
        let sim = Sim::start(worker(simulated, Mode::NixlPull, "--step-ms 1")).unwrap();
        fleet.add_example(role, &sim.config.address().to_string(), 1);
        sim
    });
    let credentials = Credentials::read(&config.access).unwrap();
    let server = Server::new(config, fleet, credentials, None);
    let shard = Shard::new(Arc::new(server), SharedMetrics::default(), None);

    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let mut client = TcpStream::connect(listener.local_addr().unwrap()).unwrap();
    let body = format!(r#"{{"prompt":"hello","max_tokens":{tokens},"stream":true}}"#);
    let client = thread::spawn(move || {
        for left in (0..requests).rev() {
            let connection = if left == 0 { "close" } else { "keep-alive" };
            let length = body.len();
            let headers = format!("connection: {connection}\r\ncontent-length: {length}");
            let request = format!("POST /v1/completions HTTP/1.1\r\n{headers}\r\n\r\n{body}");
            client.write_all(request.as_bytes()).unwrap();
        }
        io::read_to_string(client.take(1 << 20)).unwrap()
    });
    let (stream, peer) = listener.accept().unwrap();
    stream.set_nonblocking(true).unwrap();

    let runtime = runtime::build().unwrap();
    let served = async { drop(serve(&shard, stream.try_into().unwrap(), peer.ip()).await) };
    let counted = allocation_counter::measure(|| runtime.block_on(served));
    let events = client.join().unwrap().matches("data: ").count();
    assert_eq!(events, requests * (tokens + 1));
    counted.count_total
}

#[test]
fn relaying_an_event_allocates_nothing() {
    // A buffer may grow once or twice if events pile up.
    let (short, long) = (allocations(1, 10), allocations(1, 1010));
    assert!(short > 0 && long < short + 20, "{short} and {long}");
}

#[test]
fn a_request_on_warm_connections_makes_about_80_allocations() {
    let each = (allocations(110, 1) - allocations(10, 1)) / 100;
    assert!((1..=82).contains(&each), "{each}");
}
