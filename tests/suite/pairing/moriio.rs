//! What a MoRI-IO worker's registration leaves out.

use super::*;

async fn until_warning(proxy: &Proxy, text: &str) {
    eventually(&format!("a worker has the warning {text:?}"), async || {
        let mut workers = workers(proxy).await.into_iter();
        workers.any(|worker| worker["warnings"].to_string().contains(text))
    })
    .await;
}

#[tokio::test]
async fn a_worker_that_registers_but_never_starts_is_told_what_dp_needs() {
    let flags = "--health-check-interval-secs 0.01";
    let layout = Layout::new(Mode::Read, &["--fault unhealthy"], &[]);
    let cluster = Cluster::launch(binary(), layout, flags).await;
    until_warning(&cluster.proxy, "DP needs a model with experts").await;
}

#[tokio::test]
async fn an_instance_with_a_node_that_no_flag_names_gets_no_leg() {
    let wide = "--dp 2 --host 127.0.0.11 --nodes 127.0.0.11,127.0.0.12";
    let cluster = Cluster::launch(binary(), Layout::new(Mode::Write, &[""], &["", wide]), "").await;
    until_warning(&cluster.proxy, "name its nodes with --moriio-nodes").await;
    for sim in [&cluster.prefill[0], &cluster.decode[0]] {
        until_state(&cluster.proxy, sim, "healthy").await;
    }
    serve(&cluster, 6).await;
    assert_eq!(leg_count(&cluster.decode[1..]), 0);
}

#[tokio::test]
async fn a_workers_own_hold_counts_if_it_is_shorter_and_an_unconfirmed_long_one_is_warned_of() {
    let (prefill, decode) = ("--can-sleep --defer-timeout-ms 2000", "--queue-ms 600000");
    let short = cluster(Mode::Read, &[prefill], &[decode], "--kv-hold-secs 300").await;
    short.assert_serves(Api::Chat, false).await;
    let alone = "pdproxy_decode_only_total reason=hold_ended";
    short.proxy.until_metric(alone, 1.0).await;
    assert_eq!(short.proxy.metric("pdproxy_worker_warnings").await, 0.0);

    let silent = pair(Mode::Read, "--kv-hold-secs 300").await;
    until_warning(&silent.proxy, "the worker does not confirm it").await;
}

#[tokio::test]
async fn worker_config_says_what_the_proxy_and_the_model_need() {
    let print = async |flags: &str| {
        let mut process = Process::start(command(&format!(
            "{BINARY} worker-config --proxy a:1 {flags}"
        )));
        assert!(process.exit().await.success());
        process.log()
    };
    let wide = "--mode write --kv-hold-secs 90 --prefill a:8100 --decode b:8200,dp=2,node=c";
    let (configs, flags) = (
        print(wide).await,
        print(&format!("{wide} --proxy-flags")).await,
    );
    assert!(
        flags.starts_with("--moriio-nodes b:8200,c --kv-hold-secs 90\n"),
        "{flags}"
    );
    assert!(
        configs.contains("note: start the proxy with --moriio-nodes"),
        "{configs}"
    );
    assert!(
        configs.contains("DP needs a model with experts"),
        "{configs}"
    );
    let unequal = print("--mode read --prefill a:8100,tp=4 --decode b:8200,tp=8").await;
    assert!(unequal.contains("--allow-unequal-tp"), "{unequal}");
}
