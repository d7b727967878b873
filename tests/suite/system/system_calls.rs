//! Bounds the system calls of a request and of a token, which are most of what either costs.

use std::{collections::BTreeMap, fs, process::Command};

use crate::support::*;

/// How often the runtime waits depends on timing, so that is not counted.
const WAITS: [&str; 3] = ["epoll_wait", "epoll_pwait", "epoll_pwait2"];

/// Returns the calls of a warm shard while it serves this many streams on one connection.
async fn calls(mode: Mode, requests: usize, tokens: u64) -> BTreeMap<String, usize> {
    let folder = tempfile::tempdir().unwrap();
    let mut strace = Command::new("strace");
    // With -D the proxy is our own child, and strace ends when it does.
    strace.args(["-D", "-ff", "-s", "64", "-o"]);
    strace.arg(folder.path().join("thread"));
    strace.args([BINARY, "--ebpf", "off", "--shards", "1"]);
    let layout = Layout::new(mode, &[""], &["--step-ms 2"]);
    let cluster = Cluster::launch(strace, layout, "").await.ready().await;

    let mut client = cluster.proxy.connect().await;
    let mut stream = async |marker: &str, tokens| {
        let body = request_body(Api::Completions, &"a".repeat(4 << 10), tokens, true);
        let line = format!("{COMPLETIONS}?{marker}");
        let reply = client.send(&line, &[], body.to_string()).await.unwrap();
        let events = reply.text().await.matches("data: ").count();
        assert_eq!(events as u64, tokens + 1);
    };
    stream("warm", 1).await;
    for _ in 0..requests {
        stream("counted", tokens).await;
    }
    stream("after", 1).await;

    let logs = fs::read_dir(folder.path()).unwrap();
    let mut logs = logs.map(|file| fs::read_to_string(file.unwrap().path()).unwrap());
    let log = logs.find(|log| log.contains("?after")).unwrap();
    let lines = log.lines().skip_while(|line| !line.contains("?counted"));
    let mut counts = BTreeMap::new();
    for line in lines.take_while(|line| !line.contains("?after")) {
        let name = line.split('(').next().unwrap();
        if !WAITS.contains(&name) {
            *counts.entry(name.to_owned()).or_default() += 1;
        }
    }
    counts
}

#[tokio::test]
async fn a_request_takes_a_read_and_a_write_for_the_client_and_for_each_leg() {
    if !has_programs(&["strace"]) {
        return;
    }
    for mode in [Mode::Read, Mode::Write, Mode::NixlPull] {
        // Decode's head and its last event may each come alone, and that event then leaves alone.
        let counts = calls(mode, 100, 1).await;
        let total: usize = counts.values().sum();
        assert!((600..=920).contains(&total), "{mode:?}: {counts:?}");
    }
}

#[tokio::test]
async fn a_token_takes_at_most_one_read_and_one_write() {
    if !has_programs(&["strace"]) {
        return;
    }
    let counts = calls(Mode::Read, 1, 500).await;
    let total: usize = counts.values().sum();
    assert!((6..=1020).contains(&total), "{counts:?}");
}
