//! Bounds the allocations of a request and of a token, and the memory of a stream.

use std::{
    io::{self, Read, Write},
    net::{TcpListener, TcpStream},
    rc::Rc,
    sync::Arc,
    thread,
};

use allocation_counter::AllocationInfo;
use pdproxy_testkit::{
    harness::worker,
    sim::{self, Mode, Sim},
};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    task::spawn_local,
};

use super::connection::serve;
use crate::{
    config::Config,
    fleet::Fleet,
    observe::SharedMetrics,
    role::Role,
    server::{Credentials, Ends, RouterRoutes, Server, Shard},
    util::runtime,
};

/// A shard with a prefill and a decode worker, whose tokens are this far apart.
fn shard(step_ms: u32, flags: &str) -> (Rc<Shard>, [Sim; 2]) {
    let flags = &format!("--vllm-pd-disaggregation --kv-connector nixl {flags}");
    let config = Arc::new(Config::for_plain_workers(flags));
    let fleet = Arc::new(Fleet::new(config.clone(), None));
    let roles = [
        (Role::Prefill, sim::Role::Prefill),
        (Role::Decode, sim::Role::Decode),
    ];
    let pace = format!("--step-ms {step_ms} --blocks 1000000");
    let workers = roles.map(|(role, simulated)| {
        let sim = Sim::start(worker(simulated, Mode::NixlPull, &pace)).unwrap();
        fleet.add_example(role, &sim.config.address().to_string(), 1);
        sim
    });
    let credentials = Credentials::read(&config).unwrap();
    let routes = Arc::new(RouterRoutes);
    let server = Server::new(config, fleet, credentials, None, None, routes);
    let shard = Shard::new(Arc::new(server), SharedMetrics::default(), None);
    (shard, workers)
}

fn request(prompt: &str, tokens: usize, connection: &str) -> String {
    let body = format!(r#"{{"prompt":"{prompt}","max_tokens":{tokens},"stream":true}}"#);
    let headers = format!("connection: {connection}\r\ncontent-length: {}", body.len());
    format!("POST /v1/completions HTTP/1.1\r\n{headers}\r\n\r\n{body}")
}

async fn serve_next(shard: &Rc<Shard>, listener: &TcpListener) {
    let (stream, peer) = listener.accept().unwrap();
    stream.set_nonblocking(true).unwrap();
    let peer = peer.ip();
    serve(shard, stream.try_into().unwrap(), Ends { peer, port: 0 }).await;
}

/// Counts the allocations of a shard that serves streams of two legs, one after another on one
/// connection. Their tokens come one by one.
fn allocations(prompt: &str, requests: usize, tokens: usize) -> AllocationInfo {
    let ((shard, _workers), prompt) = (shard(1, ""), prompt.to_owned());
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let mut client = TcpStream::connect(listener.local_addr().unwrap()).unwrap();
    let client = thread::spawn(move || {
        for left in (0..requests).rev() {
            let connection = if left == 0 { "close" } else { "keep-alive" };
            client
                .write_all(request(&prompt, tokens, connection).as_bytes())
                .unwrap();
        }
        io::read_to_string(client.take(1 << 20)).unwrap()
    });
    let runtime = runtime::build().unwrap();
    let counted = allocation_counter::measure(|| runtime.block_on(serve_next(&shard, &listener)));
    let events = client.join().unwrap().matches("data: ").count();
    assert_eq!(events, requests * (tokens + 1));
    counted
}

#[test]
fn relaying_an_event_allocates_nothing() {
    // A buffer may grow once or twice if events pile up.
    let [short, long] = [10, 1010].map(|tokens| allocations("hello", 1, tokens).count_total);
    assert!(short > 0 && long < short + 20, "{short} and {long}");
}

#[test]
fn a_request_on_warm_connections_makes_about_40_allocations() {
    let [few, many] = [10, 110].map(|requests| allocations("hello", requests, 1).count_total);
    let each = (many - few) / 100;
    assert!((1..=43).contains(&each), "{each}");
}

#[test]
fn a_long_prompt_and_its_ids_pass_through_buffers_that_are_used_again() {
    let prompt = "word ".repeat(30_000);
    let [few, many] = [2, 12].map(|requests| allocations(&prompt, requests, 1).bytes_total);
    let each = (many - few) / 10;
    assert!(each < prompt.len() as u64, "{each}");
}

fn bytes_of_a_quiet_stream(prompt: &str, flags: &str) -> i64 {
    let ((shard, _workers), runtime) = (shard(600_000, flags), runtime::build().unwrap());
    let listener = Rc::new(TcpListener::bind("127.0.0.1:0").unwrap());
    let mut clients = Vec::with_capacity(40);
    let mut open_stream = async || {
        let mut client = tokio::net::TcpStream::connect(listener.local_addr()?).await?;
        let (shard, listener) = (shard.clone(), listener.clone());
        spawn_local(async move { serve_next(&shard, &listener).await });
        client
            .write_all(request(prompt, 2, "keep-alive").as_bytes())
            .await?;
        assert_eq!(client.read_u8().await?, b'H');
        clients.push(client.into_std()?);
        io::Result::Ok(())
    };
    let mut bytes_for_20 = || {
        let open = || (0..20).for_each(|_| runtime.block_on(open_stream()).unwrap());
        allocation_counter::measure(open).bytes_current
    };
    // The first streams also make the shard's own buffers.
    bytes_for_20();
    bytes_for_20() / 20
}

#[test]
fn a_quiet_stream_holds_no_buffer() {
    let each = bytes_of_a_quiet_stream("hello", "");
    assert!((1..=4096).contains(&each), "{each}");
}

#[test]
fn a_resumable_stream_holds_its_body_its_ids_and_no_buffer() {
    // The simulator makes a token of four bytes, and an id of up to eleven characters.
    let (body, ids) = (32 << 10, (8 << 10) * 11 / 2);
    let each = bytes_of_a_quiet_stream(&"word".repeat(8 << 10), "--resume-streams");
    assert!((body..=body + ids + (8 << 10)).contains(&each), "{each}");
}
