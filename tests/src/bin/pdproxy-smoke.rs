//! Shows that an installed proxy works: it streams the right text without root, and stops cleanly.

use std::{ffi::OsString, fs, process::Command};

use clap::Parser;
use pdproxy_testkit::{
    harness::{Cluster, Ending, Layout, Ports, Process, Proxy, expected_text, request_body},
    sim::{Api, Mode},
};
use rustix::process::Signal;

const TOKENS: u64 = 8;

#[derive(Parser)]
struct Options {
    /// The command starts a sidecar, so it gets llm-d's flags and header
    #[arg(long)]
    sidecar: bool,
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

async fn launch_sidecar(mut command: Command, layout: Layout) -> Cluster {
    let ports = Ports::free();
    let (prefill, decode) = layout.start(ports);
    command
        .args(["--host=127.0.0.1", "--secure-proxy=false"])
        .args([
            format!("--port={}", ports.clients.port()),
            format!("--metrics-port={}", ports.metrics.port()),
            format!("--model-server-port={}", decode[0].config.port),
        ]);
    let process = Process::start(command);
    let proxy = Proxy { process, ports }.started().await;
    Cluster {
        proxy,
        prefill,
        decode,
    }
}

#[tokio::main(flavor = "current_thread")]
async fn main() {
    let options = Options::parse();
    let mut command = Command::new(&options.proxy[0]);
    command.args(&options.proxy[1..]);
    let layout = |mode| Layout::new(mode, &[""], &["--step-ms 5"]);
    let mut cluster = match options.sidecar {
        true => launch_sidecar(command, layout(Mode::NixlPull)).await,
        false => {
            Cluster::launch(command, layout(Mode::Write), "")
                .await
                .ready()
                .await
        }
    };
    let user = effective_user(cluster.proxy.process.id());
    assert_ne!(user, 0, "the proxy runs as root");

    let api = Api::Completions;
    let body = request_body(api, "Hello", TOKENS, true);
    let prefill = cluster.prefill[0].config.address().to_string();
    let header = options
        .sidecar
        .then_some(("x-prefiller-host-port", &*prefill));
    let reply = cluster
        .proxy
        .send("POST /v1/completions", header.as_slice(), body.to_string())
        .await;
    assert!(reply.is_stream(), "the answer is not a stream");
    let generated = reply.generated().await;
    assert_eq!(generated.text, expected_text(api, &body, TOKENS));
    assert_eq!(generated.ending, Ending::Finished);
    assert_eq!(cluster.decode[0].observed().transfers.get(), 1);

    // A launcher that stayed as the proxy's parent would die of the signal instead.
    cluster.proxy.process.signal(Signal::TERM);
    let status = cluster.proxy.process.exit().await;
    assert!(status.success(), "after SIGTERM: {status}");
    println!("streamed {:?} as user {user}", generated.text);
}
