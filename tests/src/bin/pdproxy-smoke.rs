//! Shows that an installed proxy works: it streams the right text without root, and stops cleanly.

use std::{ffi::OsString, fs, process::Command};

use clap::Parser;
use pdproxy_testkit::{
    harness::{Cluster, Ending, Layout, expected_text, request_body},
    sim::{Api, Mode},
};
use rustix::process::Signal;

const TOKENS: u64 = 8;

#[derive(Parser)]
struct Options {
    /// The command that starts the proxy, to which the flags are added
    #[arg(required = true, trailing_var_arg = true, allow_hyphen_values = true)]
    proxy: Vec<OsString>,
}

fn effective_user(process: u32) -> u32 {
    let status = fs::read_to_string(format!("/proc/{process}/status")).expect("the proxy runs");
    let ids = status.lines().find_map(|line| line.strip_prefix("Uid:"));
    let id = ids.and_then(|ids| ids.split_whitespace().nth(1)?.parse().ok());
    id.expect("a process has a user")
}

#[tokio::main(flavor = "current_thread")]
async fn main() {
    let options = Options::parse();
    let mut command = Command::new(&options.proxy[0]);
    command.args(&options.proxy[1..]);
    let layout = Layout::new(Mode::Write, &[""], &["--step-ms 5"]);
    let mut cluster = Cluster::launch(command, layout, "").await.ready().await;
    let user = effective_user(cluster.proxy.process.id());
    assert_ne!(user, 0, "the proxy runs as root");

    let api = Api::Completions;
    let body = request_body(api, "Hello", TOKENS, true);
    let reply = cluster.proxy.post(api.path(), &body).await;
    assert!(reply.is_stream(), "the answer is not a stream");
    let generated = reply.generated().await;
    assert_eq!(generated.text, expected_text(api, &body, TOKENS));
    assert_eq!(generated.ending, Ending::Finished);

    // A launcher that stayed as the proxy's parent would die of the signal instead.
    cluster.proxy.process.signal(Signal::TERM);
    let status = cluster.proxy.process.exit().await;
    assert!(status.success(), "after SIGTERM: {status}");
    println!("streamed {:?} as user {user}", generated.text);
}
