//! Daemons that exchange hints, and so route as one.

use std::net::{Ipv4Addr, SocketAddr};

use tempfile::NamedTempFile;

use crate::support::*;

const CONNECTED: &str = "pdproxy_peers_connected";
const WORK: &str = "pdproxy_slot_work_tokens";
pub const STICKY: &str = "--policy sticky_least_loaded";
const GREETING: &[u8] = b"pdproxy-hints\x01\0\0\0\0\0\0\0\x09";

/// Workers that report no load, so that a daemon can learn of another's only from hints.
pub struct Fleet {
    pub prefill: Vec<Sim>,
    pub decode: Vec<Sim>,
    flags: String,
    pub peers: [SocketAddr; 3],
    _key: Option<NamedTempFile>,
}

impl Fleet {
    pub fn new(flags: &str) -> Self {
        let key = file_with("shared-key\n");
        let flags = format!("--peer-key-file {} {flags}", key.path().display());
        Self {
            _key: Some(key),
            ..Self::without_key(&flags)
        }
    }

    fn without_key(flags: &str) -> Self {
        let quiet = "--disable-log-stats";
        let decode = format!("{quiet} --step-ms 5");
        let layout = Layout::new(Mode::NixlPull, &[quiet; 4], &[&decode]);
        let flags = format!("{} --routing-headers {flags}", layout.flags());
        let (prefill, decode) = layout.start(Ports::free());
        let peers = [(); 3].map(|()| (Ipv4Addr::LOCALHOST, free_ports(1)).into());
        Self {
            prefill,
            decode,
            flags,
            peers,
            _key: None,
        }
    }

    /// Every daemon gets the same list, in which the first peer is known by name too.
    fn peer_flags(&self, index: usize) -> String {
        let ([a, b, c], own) = (self.peers, self.peers[index]);
        let name = format!("localhost:{}", a.port());
        format!("--peer-address {own} --peers {name} {b} {c} {a}")
    }

    pub async fn start(&self, ports: Ports, flags: &str) -> Proxy {
        let flags = format!("{} {flags}", self.flags);
        let proxy = Proxy::spawn(binary_with_default_policies(), ports, &flags);
        proxy.process.logs("serves on").await;
        proxy.until_metric("pdproxy_worker_healthy", 5.0).await;
        proxy
    }

    pub async fn daemon(&self, index: usize) -> Proxy {
        self.start(Ports::free(), &self.peer_flags(index)).await
    }

    pub async fn two_daemons(&self) -> (Proxy, Proxy) {
        let (a, b) = tokio::join!(self.daemon(0), self.daemon(1));
        until_connected(&[&a, &b]).await;
        (a, b)
    }
}

async fn until_connected(daemons: &[&Proxy]) {
    for daemon in daemons {
        let others = daemons.len() - 1;
        daemon.until_metric(CONNECTED, others as f64).await;
    }
}

pub fn prompt(topic: impl std::fmt::Display) -> String {
    format!("about {topic} ").repeat(400)
}

/// Returns the prefill slot and the reason for it.
pub async fn place(daemon: &Proxy, session: &str, prompt: &str) -> (String, String) {
    let body = request_body(Api::Completions, prompt, 1, false).to_string();
    let reply = daemon
        .send(COMPLETIONS, &[("x-session-id", session)], body)
        .await;
    let placement = placed(&reply, "prefill");
    reply.text().await;
    placement
}

async fn until_busy(daemon: &Proxy) {
    eventually("the daemon sees work", async || {
        daemon.metric(WORK).await > 0.0
    })
    .await;
}

/// Hints arrive in order, so all earlier ones have once a later stream has been seen to begin and end.
async fn until_heard(from: &Proxy, at: &Proxy) {
    at.until_metric(WORK, 0.0).await;
    let stream = begin(from, 1_000_000, true).await;
    until_busy(at).await;
    drop(stream);
    from.until_metric(WORK, 0.0).await;
    at.until_metric(WORK, 0.0).await;
}

#[tokio::test]
async fn a_prefix_is_followed_through_any_daemon_until_the_caches_are_flushed() {
    let fleet = Fleet::new("");
    let (a, b) = fleet.two_daemons().await;
    let mut homes = Vec::new();
    for topic in 0..6 {
        homes.push(place(&a, "", &prompt(topic)).await.0);
    }
    until_heard(&a, &b).await;
    for (topic, home) in homes.into_iter().enumerate() {
        let follow_up = prompt(topic) + &"and then ".repeat(50);
        let expected = (home, "cached_prefix".to_owned());
        assert_eq!(place(&b, "", &follow_up).await, expected);
    }

    eventually("the caches are flushed", async || {
        a.send("POST /flush_cache", &[], "").await.status == 200
    })
    .await;
    until_heard(&a, &b).await;
    assert_eq!(place(&b, "", &prompt(0)).await.1, "new_prefix");
    assert_eq!(a.metric("pdproxy_hints_dropped_total").await, 0.0);
    assert!(a.metric("pdproxy_hints_sent_total").await > 6.0);
}

#[tokio::test]
async fn a_prompt_that_its_worker_refused_is_retracted_everywhere() {
    let fleet = Fleet::new("--disable-retries");
    let (a, b) = fleet.two_daemons().await;
    for sim in &fleet.prefill {
        sim.fail(Fault::Busy).await;
    }
    let body = request_body(Api::Completions, &prompt("refused"), 1, false);
    assert!(a.post("/v1/completions", &body).await.status >= 500);
    fleet.prefill.iter().for_each(Sim::heal);
    until_heard(&a, &b).await;
    assert_eq!(place(&b, "", &prompt("refused")).await.1, "new_prefix");
}

#[tokio::test]
async fn a_peers_load_counts_until_the_peer_hangs_or_dies() {
    let fleet = Fleet::new("");
    let (a, b) = fleet.two_daemons().await;
    fleet.decode[0].fail(Fault::StallMidStream).await;
    let body = request_body(Api::Completions, &prompt("load"), 100, true);
    let _stream = a.post("/v1/completions", &body).await;
    let has_same_load = async |other: &Proxy| {
        let own = a.metrics().await.values(WORK);
        own.iter().sum::<f64>() > 0.0 && other.metric(WORK).await == own.iter().sum::<f64>()
    };
    eventually("the loads agree", async || has_same_load(&b).await).await;
    let late = fleet.daemon(2).await;
    eventually("a late daemon agrees", async || has_same_load(&late).await).await;

    a.process.pause().await;
    fleet.decode[0].heal();
    place(&b, "", "no request waits for a peer").await;
    b.until_metric(WORK, 0.0).await;
    b.until_metric(CONNECTED, 1.0).await;
    a.process.signal(Signal::CONT);
    until_busy(&b).await;

    a.process.signal(Signal::KILL);
    b.until_metric(WORK, 0.0).await;
    drop(a);
    let restarted = fleet.daemon(0).await;
    until_connected(&[&restarted, &b, &late]).await;
    until_heard(&b, &restarted).await;
}

#[tokio::test]
async fn a_session_is_kept_and_finished_through_any_daemon() {
    let fleet = Fleet::new(STICKY);
    let (a, b) = fleet.two_daemons().await;
    let mut homes = Vec::new();
    for session in ["s0", "s1", "s2"] {
        homes.push((session, place(&a, session, "hello").await.0));
    }
    let late = fleet.daemon(2).await;
    for daemon in [&b, &late] {
        until_heard(&a, daemon).await;
        for (session, home) in homes.iter().rev() {
            let expected = (home.clone(), "session".to_owned());
            assert_eq!(place(daemon, session, "hello").await, expected);
        }
    }
    // Only one slot has no session yet.
    let (slot, _) = place(&b, "s3", "hello").await;
    assert!(homes.iter().all(|(_, home)| *home != slot));

    until_heard(&late, &a).await;
    b.send("POST /finish_session?session_id=s0", &[], "").await;
    until_heard(&b, &a).await;
    assert_eq!(place(&a, "s0", "hello").await.1, "new_session");
}

#[tokio::test]
async fn a_successor_takes_the_peer_port_and_all_count_the_streams_that_drain() {
    let fleet = Fleet::new("");
    let (mut old, b) = fleet.two_daemons().await;
    let body = request_body(Api::Completions, "a", 1_000_000, true);
    let stream = old.post("/v1/completions", &body).await;
    let flags = format!("--takeover {}", fleet.peer_flags(0));
    let new = fleet.start(old.ports, &flags).await;
    old.process.logs("another process has the ports").await;
    // Each of them hears the other, and the process that drains.
    for daemon in [&new, &b] {
        daemon.until_metric(CONNECTED, 2.0).await;
        until_busy(daemon).await;
    }
    drop(stream);
    assert!(old.process.exit().await.success());
    until_connected(&[&new, &b]).await;
    until_heard(&b, &new).await;
    until_heard(&new, &b).await;
}

#[tokio::test]
async fn prefixes_and_sessions_survive_one_takeover_after_another() {
    for (flags, reason) in [("", "cached_prefix"), (STICKY, "session")] {
        let fleet = Fleet::new(flags);
        let mut daemon = fleet.start(Ports::free(), "").await;
        let mut homes = Vec::new();
        for topic in ["s0", "s1", "s2"] {
            homes.push((topic, place(&daemon, topic, &prompt(topic)).await.0));
        }
        for _ in 0..2 {
            let successor = fleet.start(daemon.ports, "--takeover").await;
            assert!(daemon.process.exit().await.success());
            daemon = successor;
        }
        for (topic, home) in homes.into_iter().rev() {
            let expected = (home, reason.to_owned());
            assert_eq!(place(&daemon, topic, &prompt(topic)).await, expected);
        }
    }
}

#[tokio::test]
async fn only_members_that_send_version_1_are_heard() {
    let fleet = Fleet::without_key("");
    let (daemon, address) = (fleet.daemon(0).await, fleet.peers[0]);
    let refused = |reason| format!("pdproxy_peer_connections_refused_total reason={reason}");

    let stranger = tokio::net::TcpSocket::new_v4().unwrap();
    stranger.bind(([127, 0, 0, 2], 0).into()).unwrap();
    let stream = stranger.connect(address).await.unwrap();
    assert_eq!(until_closed(stream).await, "");
    daemon.until_metric(&refused("not_member"), 1.0).await;

    let mut newer = Zmtp::dealer(address).await.unwrap();
    newer.send(b"pdproxy-hints\x02").await.unwrap();
    daemon.until_metric(&refused("version"), 1.0).await;

    let (cut_short, huge) = (b"\0\x02\x01\x00", b"\x02\xff\xff\xff\xff\xff\xff\xff\xff");
    for (count, bytes) in [(1.0, &cut_short[..]), (2.0, huge)] {
        let mut broken = Zmtp::dealer(address).await.unwrap();
        broken.send(GREETING).await.unwrap();
        broken.receive().await.unwrap();
        broken.send_raw(bytes).await.unwrap();
        daemon.until_metric(&refused("invalid"), count).await;
    }
    daemon.until_metric(CONNECTED, 0.0).await;
    place(&daemon, "", "it still serves").await;
}

#[tokio::test]
async fn libzmq_exchanges_hints_that_hold_no_text_and_a_load_that_is_not_repeated_expires() {
    let Some(mut python) = script("zmq_peer") else {
        return;
    };
    let fleet = Fleet::without_key(&format!("{STICKY} --prefill-policy cache_aware"));
    let daemon = fleet.daemon(0).await;
    python.args([fleet.peers[1], fleet.peers[0]].map(|address| address.to_string()));
    let python = Process::start(python);
    python.logs("greeted").await;
    place(&daemon, "secret-session", &prompt("secret")).await;
    for kind in ["kind 1", "kind 2", "kind 5"] {
        python.logs(kind).await;
    }
    assert!(!python.log().contains("secret"));

    // The script claims a load once, on the first slot that it hears of, and stays connected.
    daemon.until_metric(WORK, 12345.0).await;
    daemon.until_metric(WORK, 0.0).await;
    daemon.until_metric(CONNECTED, 1.0).await;
}

#[tokio::test]
async fn flags_that_could_exchange_no_hints_are_refused() {
    for (flags, message) in [
        ("--peers 127.0.0.1:1", "needs --peer-address"),
        ("--peer-address 127.0.0.1:0", "needs --peers"),
        (
            "--peer-address 0.0.0.0:0 --kubernetes-fleet f --node-name n",
            "that other nodes can reach",
        ),
    ] {
        let mut proxy = Proxy::spawn(binary(), Ports::free(), flags);
        assert!(!proxy.process.exit().await.success());
        proxy.process.logs(message).await;
    }
}

#[tokio::test]
async fn a_daemon_without_the_fleets_key_is_refused() {
    let (fleet, other_key) = (Fleet::new(""), file_with("another-key"));
    let daemon = fleet.daemon(0).await;
    let flags = format!(
        "{} --peer-key-file {}",
        fleet.peer_flags(1),
        other_key.path().display()
    );
    let stranger = fleet.start(Ports::free(), &flags).await;
    drain_by_api(&stranger, &fleet.prefill[0]).await;
    daemon
        .process
        .logs("not signed with the key in --peer-key-file")
        .await;
    assert_eq!(daemon.metric(CONNECTED).await, 0.0);
    assert_eq!(
        entry_of(&daemon, &fleet.prefill[0]).await["state"],
        "healthy"
    );
}

#[tokio::test]
async fn without_a_key_hints_guide_routing_but_change_no_setting() {
    let fleet = Fleet::without_key("");
    let (a, b) = fleet.two_daemons().await;
    a.process.logs("without --peer-key-file, drains").await;
    drain_by_api(&a, &fleet.prefill[0]).await;
    until_heard(&a, &b).await;
    assert_eq!(entry_of(&b, &fleet.prefill[0]).await["state"], "healthy");
}
