//! llm-d's flags, variables and configuration file, as the built binary takes them.

use std::{fs, process::Command};

use super::pod::*;
use crate::support::{api_server::ApiServer, *};

async fn refusal(flags: &str) -> String {
    let mut command = sidecar();
    command.args(["--host=127.0.0.1", &format!("--port={}", free_ports(8))]);
    command.args(flags.split_whitespace()).env_remove("POD_IP");
    let mut process = Process::start(command);
    assert!(!process.exit().await.success(), "{flags}");
    process.log()
}

#[tokio::test]
async fn what_cannot_work_is_refused_by_name() {
    let write = "--moriio-write-mode --moriio-local-pod-ip=127.0.0.1";
    for (flags, named) in [
        (
            "--connector=shared-storage",
            "--kv-connector shared-storage",
        ),
        ("--kv-connector offloading", "--kv-connector offloading"),
        ("--ec-connector=ec-nixl", "--ec-connector"),
        ("--metrics-cert-dir=/certs", "--metrics-cert-dir"),
        ("--no-such-flag=1", "--no-such-flag"),
        ("--enable-tls=both", "--enable-tls"),
        (
            "--tls-cipher-suites=TLS_RSA_WITH_RC4_128_SHA",
            "--tls-cipher-suites",
        ),
        ("--cert-path=/no/such/folder", "/no/such/folder/tls.crt"),
        ("--enable-ssrf-protection", "--inference-pool"),
        ("--inference-pool=a/b/c", "--inference-pool"),
        (
            "--model-server-port=65535 --data-parallel-size=2",
            "--model-server-port",
        ),
        (
            "--port=8000 --vllm-port=8001 --data-parallel-size=2",
            "overlap",
        ),
        ("--moriio-write-mode", "POD_IP"),
        (
            "--moriio-write-mode --moriio-local-pod-ip=::1",
            "--moriio-local-pod-ip",
        ),
        ("--moriio-parallel-dispatch", "--moriio-write-mode"),
        (
            &format!("{write} --moriio-dp-size=4 --moriio-remote-hosts=127.0.0.2,127.0.0.3"),
            "--moriio-dp-size-local",
        ),
        (
            &format!("{write} --moriio-dp-size=4 --data-parallel-size=2"),
            "--data-parallel-size",
        ),
        (r#"--configuration={"prot":1}"#, "no key prot"),
        ("--configuration-file=/no/such/file", "/no/such/file"),
    ] {
        let log = refusal(flags).await;
        assert!(log.contains(named), "{flags}: {log}");
    }
}

#[tokio::test]
async fn what_has_no_effect_gets_a_warning_in_a_log_of_json() {
    let ignored = [
        "--enable-p2p-pull",
        "--p2p-connector-port=7000",
        "--decode-chunk-size=64",
        "--max-idle-conns-per-host=9",
        "--zap-devel",
        "--zap-encoder=console",
        "--zap-stacktrace-level=error",
        "--zap-time-encoding=epoch",
        "-v=5",
    ];
    let flags = format!(
        "{} --zap-log-level=error --tracing=false false",
        ignored.join(" ")
    );
    let pod = Pod::new(Mode::NixlPull, "", "", &flags).await;
    pod.assert_serves(Api::Chat, true).await;
    pod.proxy.process.logs("the word false has no effect").await;
    let log = pod.proxy.process.log();
    for flag in ignored {
        let name = flag.trim_start_matches('-').split('=').next().unwrap();
        assert!(log.contains(&format!("--{name} has no effect")), "{log}");
    }
    let levels = log
        .lines()
        .map(|line| serde_json::from_str::<Value>(line).unwrap()["level"].take());
    assert_eq!(levels.collect::<Vec<_>>(), ["WARN"; 10]);
}

/// Asks for a completion with both legs, from a sidecar that has no metrics port to wait for.
async fn assert_transfers(command: Command, port: u16, [prefill, decode]: &[Sim; 2]) {
    let process = Process::start(command);
    process.logs("metrics are on no port").await;
    let (mut client, before) = (
        Client::connect(loopback(port)).await.unwrap(),
        decode.observed().transfers.get(),
    );
    let headers = [(PREFILL, &*prefill.config.address().to_string())];
    let reply = client
        .send(COMPLETIONS, &headers, hello(true).to_string())
        .await;
    assert_answers(reply.unwrap(), Api::Completions, &hello(true)).await;
    assert_eq!(decode.observed().transfers.get(), before + 1);
}

fn workers_in(mode: Mode) -> [Sim; 2] {
    [Role::Prefill, Role::Decode].map(|role| Sim::start(worker(role, mode, "")).unwrap())
}

#[tokio::test]
async fn a_flag_beats_the_file_which_beats_a_variable() {
    let (workers, port, folder) = (
        workers_in(Mode::Mooncake),
        free_ports(1),
        tempfile::tempdir().unwrap(),
    );
    let (bootstrap, decode) = (workers[0].config.handshake_port, workers[1].config.port);
    let path = folder.path().join("sidecar.yaml");
    let common = format!(
        "\u{feff}# Saved on Windows\r\nport: {port}\r\nsecure-proxy: false\r\nkv-connector: mooncake\r\nmodel-server-port: 1\r\n"
    );
    for (in_file, in_variable) in [(bootstrap, 1), (0, bootstrap)] {
        fs::write(
            &path,
            format!("{common}mooncake-bootstrap-port: {in_file}\r\n"),
        )
        .unwrap();
        let mut command = sidecar();
        command
            .args([
                "--host",
                "127.0.0.1",
                "--vllm-port",
                &decode.to_string(),
                "--configuration-file",
            ])
            .arg(&path);
        command
            .env("MOONCAKE_BOOTSTRAP_PORT", in_variable.to_string())
            .env("INFERENCE_POOL", "")
            .env("MORIIO_DNS_RESOLVE_TTL_SECONDS", "0")
            .env("POD_IP", "not an address");
        assert_transfers(command, port, &workers).await;
    }
}

#[tokio::test]
async fn the_patched_deployment_is_accepted_and_its_sidecar_serves_under_llm_ds_name() {
    let Some(api) = ApiServer::without_chart().await else {
        return;
    };
    let (workers, port) = (workers_in(Mode::NixlPull), free_ports(1));
    let arguments = json!([
        format!("--port={port}"),
        format!("--vllm-port={}", workers[1].config.port),
        "--connector=nixlv2",
        "--secure-proxy=false",
        "--zap-log-level=2"
    ]);
    let labels = json!({"llm-d.ai/role": "decode"});
    let deployment = json!({
        "apiVersion": "apps/v1", "kind": "Deployment", "metadata": {"name": "decode"},
        "spec": {"selector": {"matchLabels": labels}, "template": {"metadata": {"labels": labels}, "spec": {
            "initContainers": [{"name": "routing-proxy", "image": "llm-d", "restartPolicy": "Always", "args": arguments}],
            "containers": [{"name": "vllm", "image": "vllm"}],
        }}},
    });
    api.kubectl("create --filename -", &deployment.to_string())
        .await;
    let patch = in_repository("deploy/llm-d/decode-patch.yaml");
    api.kubectl(&format!("patch deployment decode --patch-file {patch}"), "")
        .await;
    let containers =
        api.get("deployment decode").await["spec"]["template"]["spec"]["initContainers"].take();
    let [container] = &containers.as_array().unwrap()[..] else {
        panic!("{containers}")
    };
    assert_eq!(
        container["image"],
        concat!("pdproxy-sidecar:", env!("CARGO_PKG_VERSION"))
    );

    let folder = tempfile::tempdir().unwrap();
    let entry_point = folder.path().join("pd-sidecar");
    std::os::unix::fs::symlink(BINARY, &entry_point).unwrap();
    let mut command = Command::new(entry_point);
    command.args(
        container["args"]
            .as_array()
            .unwrap()
            .iter()
            .filter_map(Value::as_str),
    );
    command.arg("--host=127.0.0.1").env("PDPROXY_EBPF", "off");
    assert_transfers(command, port, &workers).await;
}
