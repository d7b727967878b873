//! Sends a proxy a typical mix of requests, so that an instrumented build can record its profile.

use std::{path::PathBuf, process::Command};

use clap::{Parser, ValueEnum};
use futures_util::future::join_all;
use pdproxy_testkit::{
    bench::load::{Load, Transport, id_prompt, text_prompt},
    harness::{Cluster, Layout},
    sim::{Api, Mode},
};
use rustix::process::Signal;

#[derive(Parser)]
struct Options {
    /// The pdproxy binary
    #[arg(long)]
    proxy: PathBuf,
}

async fn train(cluster: &Cluster, mode: Mode) {
    for load in [
        Load::new(text_prompt(4 << 10), 1, 16, 100),
        Load::new(text_prompt(16 << 10), 200, 32, 2),
        Load::new(text_prompt(512 << 10), 4, 2, 10),
        Load::new(id_prompt(32 << 10), 4, 2, 10),
        Load::agent(2, 10),
        Load::new(text_prompt(4 << 10), 50, 32, 2).over(Transport::Http2(2)),
    ] {
        let answered = load.run(cluster.proxy.ports.clients).await;
        answered.expect("all are answered");
    }
    for (api, stream) in Api::of(mode)
        .into_iter()
        .flat_map(|api| [(api, true), (api, false)])
    {
        join_all((0..50).map(|_| cluster.assert_serves(api, stream))).await;
    }
}

#[tokio::main(flavor = "current_thread")]
async fn main() {
    let options = Options::parse();
    let defaults = Mode::value_variants().iter().map(|&mode| (mode, ""));
    let production = [Mode::Read, Mode::NixlPull]
        .map(|mode| (mode, "--resume-streams --count-tokens --access-log"));
    for (mode, flags) in defaults.chain(production) {
        let flags = format!("--ebpf off {flags}");
        let layout = Layout::new(mode, &["--dp 2"; 2], &["--dp 2 --step-ms 2"; 2]);
        let command = Command::new(&options.proxy);
        let launched = Cluster::launch(command, layout.without_records(), &flags);
        let mut cluster = launched.await.ready().await;
        train(&cluster, mode).await;
        // The profile is written only if the process exits by itself.
        cluster.proxy.process.signal(Signal::TERM);
        assert!(cluster.proxy.process.exit().await.success());
    }
}
