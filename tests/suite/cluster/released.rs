//! The current code beside an earlier release, whose binary `EARLIER_PDPROXY` names.

use std::{cell::Cell, env, process::Command};

use pdproxy_testkit::upgrade;

use crate::{
    cluster::kubernetes::{assert_serves, start, until_healthy},
    support::{api_server::ApiServer, *},
};

fn earlier() -> String {
    env::var("EARLIER_PDPROXY").expect("EARLIER_PDPROXY names a binary")
}

#[tokio::test]
#[ignore = "it needs the binary of an earlier release"]
async fn kernel_takeovers_from_it_and_back_lose_nothing_under_load() {
    let Some(cgroup) = privileged() else { return };
    let layout = Layout::new(Mode::Write, &[""], &[upgrade::DECODE_FLAGS]).without_records();
    let cluster = Cluster::launch(cgroup.command(earlier()), layout, "--ebpf require");
    let (mut cluster, is_current) = (cluster.await.ready().await, Cell::new(false));
    let start = |ports, flags: &str| {
        is_current.update(|was| !was);
        let program = if is_current.get() {
            BINARY.to_owned()
        } else {
            earlier()
        };
        Proxy::spawn(
            cgroup.command(program),
            ports,
            &format!("--ebpf require {flags}"),
        )
    };
    let tally = upgrade::take_over(5, &mut cluster.proxy, start).await;
    println!("{tally:?}");
    assert_eq!(tally.lost(), [0; 4]);
    cluster.until_settled().await;
}

#[tokio::test]
#[ignore = "it needs the binary of an earlier release"]
async fn each_pairs_its_own_worker_with_the_others_and_follows_its_drain() {
    let Some(api) = ApiServer::with_chart("").await else {
        return;
    };
    let current = api.daemon("current", Ports::free()).await;
    let (mut command, token) = (
        Command::new(earlier()),
        api.kubectl("create token pdproxy", "").await,
    );
    command.env("KUBECONFIG", api.config_for(token.trim(), api.port));
    let flags = "--ebpf off --kubernetes-fleet pdproxy --node-name earlier";
    let earlier = Proxy::spawn(command, Ports::free(), flags).started().await;

    let daemons = [&current, &earlier];
    let prefill = daemons.map(|daemon| start(Role::Prefill, daemon));
    let decode = daemons.map(|daemon| start(Role::Decode, daemon));
    until_healthy(&daemons, 4).await;
    for (owner, sim) in [(&current, &prefill[0]), (&earlier, &decode[1])] {
        let line = format!("POST /workers/http%3A%2F%2F{}/drain", sim.config.address());
        edit(owner, &line, Value::Null).await;
        for daemon in daemons {
            until_state(daemon, sim, "drained").await;
        }
    }
    for daemon in daemons {
        assert_serves(daemon).await;
    }
    let served = prefill.iter().chain(&decode).map(|sim| legs(sim).len());
    assert_eq!(served.collect::<Vec<_>>(), [0, 2, 2, 0]);
}
